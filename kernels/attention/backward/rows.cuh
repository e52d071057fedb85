// The two passes over the queries' rows, before and after the backward kernel. Eight lanes take a row, each 8 columns
// of every slab.
#pragma once

#include "attention/backward/problem.cuh"
#include "common/pack.cuh"

namespace moe_gate::attention::backward {

struct QueryRow {
  using Lanes = StridedRow<8, 8>;
  int64_t thread;
  int index, batch, position, head;

  static Geometry geometry(HeadTensor const& q) { return Cell::geometry(int64_t(q.batch) * q.length * q.heads, 8); }

  MOE_DEVICE explicit QueryRow(HeadTensor const& q) : thread(int64_t(blockIdx.x) * kRowThreads + threadIdx.x) {
    index = thread / 8;
    int token = index / q.heads;
    batch = token / q.length, position = token - batch * q.length, head = index - token * q.heads;
  }

  MOE_DEVICE uint16_t const* in(HeadTensor const& tensor) const {
    return static_cast<uint16_t const*>(tensor.data) + batch * tensor.batch_stride + position * tensor.position_stride +
           head * tensor.head_stride;
  }

  // The row's sum of d_out * out. A whole warp calls it together.
  template <class Config>
  MOE_DEVICE float delta(HeadTensor const& out, HeadTensor const& d_out, bool exists) const {
    using Values = Pack<Codec<Config::kDtype>, true>;
    int lane = Lanes::lane();
    float sum = 0.f;
    MOE_UNROLL
    for (int first = 0; first < Config::kValueDim / 8; first += 8) {
      bool wanted = exists && 8 * (first + lane) < out.head_dim;
      Values result = Values::load(in(out), first + lane, wanted);
      Values gradient = Values::load(in(d_out), first + lane, wanted);
      // A row that sees no key is zeros, and a NaN in its gradient must not reach the sinks.
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) sum = result[i] == 0.f ? sum : __fmaf_rn(result[i], gradient[i], sum);
    }
    return Lanes::sum(sum);
  }
};

// Computes each row's two terms, and zeroes the sums and the counters.
template <class Config>
__global__ void __launch_bounds__(kRowThreads) prepare_kernel(__grid_constant__ Arguments const args) {
  constexpr int kSlabs = Config::kHeadDim / kTileDepth;
  QueryRow row(args.q);
  int lane = QueryRow::Lanes::lane();
  bool exists = row.batch < args.q.batch;
  wait_for_previous_kernel();

  float delta = row.delta<Config>(args.out, args.d_out, exists);
  for (int64_t i = row.thread; i < args.counter_count; i += int64_t(gridDim.x) * kRowThreads) args.counters[i] = 0;
  if (!exists) return;

  MOE_UNROLL
  for (int i = 0; i < 2 * kSlabs; ++i) {
    reinterpret_cast<float4*>(args.d_q_sums)[(int64_t(row.index) * 2 * kSlabs + i) * 8 + lane] = {};
  }
  if (lane > 0) return;
  int in_lse = (row.batch * args.q.heads + row.head) * args.q.length + row.position;
  args.lse_log2[in_lse] = args.lse[in_lse] * kLog2E;
  args.delta[in_lse] = args.d_lse ? delta - args.d_lse[in_lse] : delta;
}

// Scales and rounds the queries' gradient.
template <class Config>
__global__ void __launch_bounds__(kRowThreads) finish_kernel(__grid_constant__ Arguments const args) {
  constexpr int kSlabs = Config::kHeadDim / kTileDepth;
  QueryRow row(args.q);
  int lane = QueryRow::Lanes::lane(), packs = args.q.head_dim / 8;
  wait_for_previous_kernel();
  if (row.batch >= args.q.batch) return;

  Vector<4> sums[kSlabs][2];
  MOE_UNROLL
  for (int slab = 0; slab < kSlabs; ++slab) {
    int64_t first = SumsLayout::row(args.q, kSlabs, row.batch, row.head, slab, row.position) * kTileDepth;
    auto* source = reinterpret_cast<Vector<4> const*>(args.d_q_sums + first + SumsLayout::column(row.position, lane));
    sums[slab][0] = source[0], sums[slab][1] = source[1];
  }
  MOE_UNROLL
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (8 * slab + lane >= packs) return;
    Pack<Codec<Config::kDtype>, true>::store(args.d_q, int64_t(row.index) * packs + 8 * slab + lane,
                                             [&](int i) { return sums[slab][i / 4].at[i % 4] * args.scale; });
  }
}

}  // namespace moe_gate::attention::backward
