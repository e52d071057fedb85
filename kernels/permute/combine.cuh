// Each token's weighted sum of its K rows, and its gradients. Rows at or past `end` are never read.
#pragma once

#include "common/row.cuh"
#include "common/pack.cuh"
#include "common/slots.cuh"

namespace moe_gate {

struct CombineArguments {
  void const* rows;      // [at least `end`, width]
  void const* weights;   // [tokens, K], or null for a plain sum: the gradient of the gather
  int const* positions;  // [tokens, K]
  int const* end;        // the last offset
  void* y;               // [tokens, width]
  int tokens, top_k, width;
  Dtype dtype, weights_dtype;
  int only_rows_are_new;  // the launch before is one of ours and writes nothing else, so the rest is read while it runs
};

struct CombineBackwardArguments {
  void const* d_y;
  void const* rows;
  void const* weights;
  int const* positions;
  int const* end;
  void* d_rows;
  void* d_weights;
  int tokens, top_k, width, row_count;
  Dtype dtype, weights_dtype;
};

constexpr int kLoadsInFlight = 4;
constexpr int kCtasPerSm = 4;  // allows 64 registers: with fewer, ptxas waits between those loads

// A thread sums one pack of a token, in slot order.
template <bool kWide>
__global__ void __launch_bounds__(kRowThreads, kCtasPerSm)
    combine_kernel(__grid_constant__ Packed<CombineArguments> const args) {
  Cell cell(args.packs);
  if (args.only_rows_are_new) __threadfence();  // empties L1 of what an earlier call had at the same addresses
  else wait_for_previous_kernel();
  if (cell.row >= args.tokens) return;
  unsigned end = *args.end;
  int first_slot = int(cell.row) * args.top_k;
  bool stray = false;

  with_codec(args.dtype, [&](auto codec) {
    using Values = Pack<decltype(codec), kWide>;
    float sums[Values::kSize] = {};
    MOE_NO_UNROLL
    for (int k = 0; k < args.top_k; k += kLoadsInFlight) {
      int rows[kLoadsInFlight];
      float weights[kLoadsInFlight];
      Values values[kLoadsInFlight];
      auto slot = [&](int j) { return first_slot + least(k + j, args.top_k - 1); };
      MOE_UNROLL
      for (int j = 0; j < kLoadsInFlight; ++j) rows[j] = args.positions[slot(j)];
      with_codec(args.weights_dtype, [&](auto narrow) {
        MOE_UNROLL
        for (int j = 0; j < kLoadsInFlight; ++j) weights[j] = args.weights ? load(narrow, args.weights, slot(j)) : 1.f;
      });
      if (k == 0 && args.only_rows_are_new) wait_for_previous_kernel();
      MOE_UNROLL
      for (int j = 0; j < kLoadsInFlight; ++j) {
        bool kept = k + j < args.top_k && unsigned(rows[j]) < end;
        stray |= rows[j] == kStray;
        values[j] = Values::load(args.rows, int64_t(rows[j]) * args.packs + cell.column, kept);
        weights[j] = kept ? weights[j] : 0.f;
      }
      MOE_UNROLL
      for (int j = 0; j < kLoadsInFlight; ++j) {
        MOE_UNROLL
        for (int i = 0; i < Values::kSize; ++i) sums[i] = fmaf(weights[j], values[j][i], sums[i]);
      }
    }
    Values::store(args.y, cell.index, [&](int i) { return sums[i]; });
  });
  if (stray) report_stray_id();
}

// A warp takes one slot, so that its weight's gradient needs no atomics. A token's slots are neighbouring warps,
// which find its gradient in the cache.
template <bool kWide>
__global__ void __launch_bounds__(kRowThreads, kCtasPerSm)
    combine_backward_kernel(__grid_constant__ Packed<CombineBackwardArguments> const args) {
  using Warp = RowLayout<32, 1, 1>;
  int slot = blockIdx.x * (kRowThreads / 32) + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (slot >= args.tokens * args.top_k) return;
  int row = args.positions[slot];
  bool kept = row < *args.end;
  float weight, dot = 0.f;
  with_codec(args.weights_dtype, [&](auto codec) { weight = load(codec, args.weights, slot); });
  if (!kept) weight = 0.f;
  int64_t token_start = int64_t(slot / args.top_k) * args.packs, row_start = int64_t(row) * args.packs;

  with_codec(args.dtype, [&](auto codec) {
    using Values = Pack<decltype(codec), kWide>;
    MOE_NO_UNROLL
    for (int first = Warp::lane(); first < args.packs; first += 32 * kLoadsInFlight) {
      Values d_y[kLoadsInFlight], values[kLoadsInFlight];
      MOE_UNROLL
      for (int j = 0; j < kLoadsInFlight; ++j) {
        int column = first + 32 * j;
        d_y[j] = Values::load(args.d_y, token_start + column, kept && column < args.packs);
        values[j] = Values::load(args.rows, row_start + column, kept && column < args.packs);
      }
      MOE_UNROLL
      for (int j = 0; j < kLoadsInFlight; ++j) {
        int column = first + 32 * j;
        MOE_UNROLL
        for (int i = 0; i < Values::kSize; ++i) dot = fmaf(d_y[j][i], values[j][i], dot);
        if (column < args.packs && row < args.row_count)
          Values::store(args.d_rows, row_start + column, [&](int i) { return weight * d_y[j][i]; });
      }
    }
  });
  dot = Warp::sum(dot);
  if (Warp::lane() == 0) with_codec(args.weights_dtype, [&](auto codec) { store(codec, args.d_weights, slot, dot); });
}

inline cudaError_t launch_combine(Queue queue, CombineArguments const& args) {
  Packing packing(args.width, args.dtype, args.rows, args.y);
  Geometry geometry = Cell::geometry(args.tokens, packing.packs);
  return launch_packed<combine_kernel<true>, combine_kernel<false>>(geometry, queue, packing, args);
}

inline cudaError_t launch_combine_backward(Queue queue, CombineBackwardArguments const& args) {
  Packing packing(args.width, args.dtype, args.d_y, args.rows, args.d_rows);
  Geometry geometry = Cell::geometry(args.tokens * args.top_k, 32);
  return launch_packed<combine_backward_kernel<true>, combine_backward_kernel<false>>(geometry, queue, packing, args);
}

}  // namespace moe_gate
