// How a matrix row is spread over the registers of neighbouring lanes, and reductions along it.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

// `Lanes` lanes share a row, in interleaved runs of `Run` consecutive columns. With 4 lanes and runs of 2:
//
//   column   0 1 2 3 4 5 6 7 8 9 ...
//   lane     0 0 1 1 2 2 3 3 0 0
//   value    0 1 0 1 0 1 0 1 2 3
//
// A warp holds 32 / Lanes rows. All of its lanes must call the reductions together.
template <int Lanes, int Run, int Values>
struct RowLayout {
  static constexpr int kLanes = Lanes, kRun = Run, kValues = Values;
  static constexpr int kColumns = Lanes * Values, kRowsPerWarp = 32 / Lanes;
  static constexpr int kVector = Run % 4 == 0 ? 4 : Run % 2 == 0 ? 2 : 1;  // values that can move together
  static_assert(32 % Lanes == 0 && Values % Run == 0);

  static MOE_DEVICE int lane() { return threadIdx.x % Lanes; }
  static MOE_DEVICE int row_in_warp() { return threadIdx.x % 32 / Lanes; }

  // The columns of value i in the first lane, the last lane and this one.
  static MOE_HOST_DEVICE constexpr int first_column(unsigned i) { return i / Run * (Lanes * Run) + i % Run; }
  static MOE_HOST_DEVICE constexpr int last_column(int i) { return first_column(i) + (Lanes - 1) * Run; }
  static MOE_DEVICE int column(int i) { return first_column(i) + lane() * Run; }
  static MOE_HOST_DEVICE constexpr int value_of(int column) { return column / (Lanes * Run) * Run + column % Run; }

  // Whether begin <= column(i) < end. In an unrolled loop it is a constant wherever the lanes agree.
  static MOE_DEVICE bool within(int i, int begin, int end) {
    if (last_column(i) < begin || first_column(i) >= end) return false;
    return (first_column(i) >= begin || column(i) >= begin) && (last_column(i) < end || column(i) < end);
  }

  // A butterfly, so every lane gets the same bits.
  template <class T, class Op>
  static MOE_DEVICE T reduce(T x, Op op) {
    MOE_UNROLL
    for (int step = 1; step < Lanes; step *= 2) x = op(x, __shfl_xor_sync(kWholeWarp, x, step));
    return x;
  }

  static MOE_DEVICE int max(int x) {
    if constexpr (Lanes == 32) return __reduce_max_sync(kWholeWarp, x);
    else return reduce(x, [](int a, int b) { return most(a, b); });
  }

  static MOE_DEVICE float max(float x) {
    if constexpr (Lanes == 32) return from_ordered(max(to_ordered(x)));
    else return reduce(x, [](float a, float b) { return max_nan(a, b); });
  }

  static MOE_DEVICE float sum(float x) {
    return reduce(x, [](float a, float b) { return __fadd_rn(a, b); });
  }

  // Bit l is lane l's vote.
  static MOE_DEVICE unsigned ballot(bool vote) {
    return __ballot_sync(kWholeWarp, vote) >> (row_in_warp() * Lanes) & (kWholeWarp >> (32 - Lanes));
  }

  // The sum of x <= Most over the lanes before this one, and over all of them.
  template <int Most = INT_MAX>
  static MOE_DEVICE int prefix_sum(int x, int& total) {
    if constexpr (Lanes > 4 && Most <= 16) {  // a vote for each bit: they do not wait for each other, as shuffles do
      int before = 0;
      total = Lanes == 32 ? __reduce_add_sync(kWholeWarp, x) : 0;
      MOE_UNROLL
      for (int bit = 1; bit <= Most; bit *= 2) {
        unsigned votes = ballot(x & bit);
        before += bit * __popc(votes & ((1u << lane()) - 1));
        if (Lanes < 32) total += bit * __popc(votes);
      }
      return before;
    } else {
      int before = 0;
      total = x;
      MOE_UNROLL
      for (int step = 1; step < Lanes; step *= 2) {
        int others = __shfl_xor_sync(kWholeWarp, total, step);
        before += lane() & step ? others : 0;
        total += others;
      }
      return before;
    }
  }
};

// One of the two rows, 8 apart, that a thread holds of a wgmma accumulator.
template <int Columns>
using AccumulatorRow = RowLayout<4, 2, Columns / 4>;

// A row read from memory, with consecutive lanes on consecutive columns.
template <int Lanes, int Columns>
using StridedRow = RowLayout<Lanes, 1, ceil_div(Columns, Lanes)>;

// The fewest lanes that hold a row in `values` registers each. Eight lanes still read whole sectors.
constexpr int lanes_for(int columns, int values) { return least(32, most(8, ceil_pow2(ceil_div(columns, values)))); }

}  // namespace moe_gate
