// Hiding keys from queries.
#pragma once

#include "attention/problem.cuh"

namespace moe_gate::attention {

// A thread holds parts of two rows of an accumulator, its halves, in alternating pairs of values.
MOE_HOST_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
MOE_HOST_DEVICE constexpr int value_in_accumulator(int half, int i) { return i / 2 * 4 + 2 * half + i % 2; }

// The row of the tile. The first warpgroup is the producer's.
MOE_DEVICE int first_row_of_warp() { return (threadIdx.x / 32 - 4) * 16; }
MOE_DEVICE int row_of_thread(int half) { return first_row_of_warp() + threadIdx.x % 32 / 4 + 8 * half; }

// Bit i says whether a lane's value i lies fewer than `columns` columns after its first.
MOE_DEVICE unsigned values_before(int columns) {
  unsigned within = most(columns, 0);
  return __funnelshift_lc(~0u, 0, within / 8 * 2 + least(within % 8, 2));
}

// Sets the scores of unseen keys to -inf, whatever they were. One instruction turns several bits into predicates,
// where comparing would take two for each score.
template <int Values>
MOE_DEVICE void mask_scores(Params const& params, Work const& work, int block, float (&scores)[Values]) {
  using Row = AccumulatorRow<2 * Values>;
  static_assert(Row::kValues <= 32);
  int origin = block * Row::kColumns + Row::column(0);
  MOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    int reach = work.reach + row_of_thread(half) / params.pack;
    unsigned seen = values_before(least(reach, work.keys) - origin);
    seen &= ~values_before(reach - params.args.window - origin);
    MOE_UNROLL
    for (int i = 0; i < Row::kValues; ++i) {
      float& score = scores[value_in_accumulator(half, i)];
      score = seen & 1u << i ? score : -INFINITY;
    }
  }
}

// Zeroes a block's values from row `used` on. They may be a cache's unused part or the next sequence, and a zero
// probability does not hide a NaN. Every warpgroup writes the same zeros, so that none waits for another.
template <int Slabs, int Rows>
MOE_DEVICE void clear_values(char* values, int used, int barrier) {
  MOE_NO_UNROLL
  for (int at = used * kTileRowBytes + threadIdx.x % 128 * 16; at < Rows * kTileRowBytes; at += 128 * 16) {
    MOE_UNROLL
    for (int slab = 0; slab < Slabs; ++slab) *reinterpret_cast<uint4*>(values + slab * Rows * kTileRowBytes + at) = {};
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
}

}  // namespace moe_gate::attention
