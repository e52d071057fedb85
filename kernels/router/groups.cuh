// Group-limited routing: which of a thread's values lie in the row's best groups.
#pragma once

#include "router/top_k.cuh"

namespace moe_gate {

// `scores` include the selection bias. The lower group wins a tie, and a NaN sum ranks first.
template <class Rule, class Row>
MOE_DEVICE Subset<Row::kValues> in_best_groups(float const (&scores)[Row::kValues]) {
  constexpr int N = Row::kValues, kGroups = Rule::kGroups, kSize = Rule::kExperts / kGroups;
  static_assert(kGroups <= 32, "the kept groups are the bits of one word");

  int sums[kGroups];
  MOE_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    int begin = g * kSize, end = begin + kSize;
    BestKeys<Rule::kGroupTop> best;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (Row::last_column(i) >= begin && Row::first_column(i) < end) {
        best.insert(Row::within(i, begin, end) ? scores[i] : -INFINITY);
      }
    }
    float sum = 0.f;
    best.template merge<Row, Rule::kGroupTop, true>([&](float score) { sum = __fadd_rn(sum, score); });
    sums[g] = to_ordered(sum);
  }

  // Every lane has every sum, so they share out the ranking.
  unsigned kept = 0;
  MOE_UNROLL
  for (int first = 0; first < kGroups; first += Row::kLanes) {
    int group = first + Row::lane(), sum = INT_MIN, rank = 0;
    MOE_UNROLL
    for (int g = first; g < least(kGroups, first + Row::kLanes); ++g) sum = g == group ? sums[g] : sum;
    MOE_UNROLL
    for (int g = 0; g < kGroups; ++g) rank += g < group ? sums[g] >= sum : sums[g] > sum;
    kept |= Row::ballot(rank < Rule::kTopGroups) << first;
  }

  Subset<N> members;
  MOE_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    members.add_if(kept >> g & 1, Subset<N>::where([&](int i) { return Row::within(i, g * kSize, (g + 1) * kSize); }));
  }
  return members;
}

}  // namespace moe_gate
