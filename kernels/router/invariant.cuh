// The GEMM ahead of the select kernel under `batch_invariant`, where cuBLAS would choose its order of summing by the
// number of tokens. One warp forms each whole sum, so every token's has one order.
#pragma once

#include "common/launch.cuh"
#include "common/mma.cuh"

namespace moe_gate {

// The operands are contiguous and start on 16 bytes, and `depth` is a multiple of 8.
struct InvariantArguments {
  void const* left;   // [rows, depth]
  void const* right;  // [columns, depth]
  float* product;     // [rows, columns]
  int rows, columns, depth;
  Dtype dtype;
};

constexpr int kInvariantTile = 64;  // rows and columns of a CTA, whose four warps take a quarter each

template <Dtype kOperands>
__global__ void __launch_bounds__(128) invariant_kernel(__grid_constant__ InvariantArguments const args) {
  int across = ceil_div(args.columns, kInvariantTile), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int first_row = blockIdx.x / across * kInvariantTile + warp / 2 * 32;
  int first_column = blockIdx.x % across * kInvariantTile + warp % 2 * 32;
  wait_for_previous_kernel();
  if (first_row >= args.rows || first_column >= args.columns) return;

  // The order within a step is free if both operands agree, so a lane's 16 bytes feed two instructions.
  int packs = args.depth / 8;
  auto load = [&](void const* matrix, int first, int rows, int pack) {
    int64_t row = least(first + lane / 4, rows - 1);
    return pack < packs ? static_cast<uint4 const*>(matrix)[row * packs + pack] : uint4{};
  };
  float4 sums[2][4] = {};
#pragma unroll 2
  for (int first_pack = 0; first_pack < packs; first_pack += 4) {
    uint4 left[4], right[4];
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      left[i] = load(args.left, first_row + 8 * i, args.rows, first_pack + lane % 4);
      right[i] = load(args.right, first_column + 8 * i, args.columns, first_pack + lane % 4);
    }
    MOE_UNROLL
    for (int n = 0; n < 8; ++n) {
      uint4 upper = left[n / 4 * 2], lower = left[n / 4 * 2 + 1], column = right[n % 4];
      mma<kOperands>(sums[n / 4][n % 4], {upper.x, lower.x, upper.y, lower.y}, {column.x, column.y});
      mma<kOperands>(sums[n / 4][n % 4], {upper.z, lower.z, upper.w, lower.w}, {column.z, column.w});
    }
  }

  MOE_UNROLL
  for (int n = 0; n < 8; ++n) {
    float4 sum = sums[n / 4][n % 4];
    float values[] = {sum.x, sum.y, sum.z, sum.w};
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      int row = first_row + n / 4 * 16 + i / 2 * 8 + lane / 4, column = first_column + n % 4 * 8 + lane % 4 * 2 + i % 2;
      if (row < args.rows && column < args.columns) args.product[int64_t(row) * args.columns + column] = values[i];
    }
  }
}

inline cudaError_t launch_invariant(Queue queue, InvariantArguments const& args) {
  Geometry geometry{unsigned(ceil_div(args.rows, kInvariantTile)) * ceil_div(args.columns, kInvariantTile), 128};
  if (args.dtype == Dtype::kBFloat16) return launch<invariant_kernel<Dtype::kBFloat16>>(geometry, queue, args);
  return launch<invariant_kernel<Dtype::kFloat16>>(geometry, queue, args);
}

}  // namespace moe_gate
