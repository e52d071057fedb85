// Hiding keys from queries.
#pragma once

#include "common/row.cuh"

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

// Sets one row's scores outside the columns [begin, end) to -inf, whatever they were. One instruction turns several
// bits into predicates, where comparing would take two for each score.
template <int Values>
MOE_DEVICE void mask_row(float (&scores)[Values], int half, int begin, int end) {
  using Row = AccumulatorRow<2 * Values>;
  static_assert(Row::kValues <= 32);
  unsigned seen = values_before(end - Row::column(0)) & ~values_before(begin - Row::column(0));
  MOE_UNROLL
  for (int i = 0; i < Row::kValues; ++i) {
    float& score = scores[value_in_accumulator(half, i)];
    score = seen & 1u << i ? score : -INFINITY;
  }
}

}  // namespace moe_gate::attention
