// Group-limited routing: which of a thread's values lie in the row's best groups.
#pragma once

#include <type_traits>
#include <utility>

#include "router/top_k.cuh"

namespace moe_gate {

// Whether `lanes` lanes can each hold a run of experts from one group alone.
template <class Rule>
constexpr bool lanes_fit_groups(int lanes) {
  return Rule::kGroups > 1 && lanes % Rule::kGroups == 0 && Rule::kExperts % lanes == 0;
}

// The layout for a row that is read from memory: one run to a lane if that fits the groups, else runs of up to four.
template <class Rule, int Lanes, int Values = ceil_div(Rule::kExperts, Lanes), int Run = least(4, ceil_pow2(Values))>
using LoadedRow = std::conditional_t<lanes_fit_groups<Rule>(Lanes), RowLayout<Lanes, Values, Values>,
                                     RowLayout<Lanes, Run, round_up(Values, Run)>>;

// The lower group wins a tie, and a NaN sum ranks first.
template <class Rule, class Row>
class Groups {
  static constexpr int N = Row::kValues, kGroups = Rule::kGroups, kSize = Rule::kExperts / kGroups;
  static_assert(kGroups <= 32, "the kept groups are the bits of one word");

 public:
  static constexpr bool kOnePerLane = lanes_fit_groups<Rule>(Row::kLanes) && Row::kRun == N;

  // `scores` include the selection bias.
  static MOE_DEVICE Subset<N> in_best(Keys<N> const& scores) {
    Subset<N> members;
    if constexpr (kOnePerLane) {
      // The lanes of a group share out the other groups, and their votes add up to its rank.
      constexpr int kSpan = Row::kLanes / kGroups, kEach = ceil_div(kGroups, kSpan);
      int sum = sum_of_best<kSpan>(scores), group = Row::lane() / kSpan, rank = 0;
      MOE_UNROLL
      for (int i = 0; i < kEach; ++i) {
        int other = i * kSpan + Row::lane() % kSpan;
        bool first = precedes(__shfl_sync(kWholeWarp, sum, other * kSpan, Row::kLanes), other, sum, group);
        rank += kSpan == 1 ? first : __popc(Row::ballot(first && other < kGroups) >> group * kSpan & (1u << kSpan) - 1);
      }
      members.add_if(rank < Rule::kTopGroups, Subset<N>::where([](int) { return true; }));
    } else {
      int sums[kGroups];
      sum_each(scores, sums, std::make_integer_sequence<int, kGroups>{});
      // Every lane has every sum, so they share out the ranking.
      unsigned kept = 0;
      MOE_UNROLL
      for (int first = 0; first < kGroups; first += Row::kLanes) {
        int group = first + Row::lane(), sum = 0, rank = 0;
        MOE_UNROLL
        for (int g = first; g < least(kGroups, first + Row::kLanes); ++g) sum = g == group ? sums[g] : sum;
        MOE_UNROLL
        for (int g = 0; g < kGroups; ++g) rank += precedes(sums[g], g, sum, group);
        kept |= Row::ballot(rank < Rule::kTopGroups) << first;
      }
      MOE_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        members.add_if(kept >> g & 1,
                       Subset<N>::where([&](int i) { return Row::within(i, g * kSize, (g + 1) * kSize); }));
      }
    }
    return members;
  }

 private:
  struct Depth {
    static MOE_HOST_DEVICE constexpr int of(int) { return Rule::kGroupTop; }
  };

  template <int Lanes, int Count>
  static MOE_DEVICE int sum_of_best(Keys<Count> const& scores) {
    Keys<Rule::kGroupTop> best = merged_across<Lanes, Depth>(best_of<Rule::kGroupTop>(scores));
    float sum = best.at[0];
    MOE_UNROLL
    for (int i = 1; i < Rule::kGroupTop; ++i) sum = __fadd_rn(sum, best.at[i]);
    return to_ordered(sum);
  }

  template <int... Group>
  static MOE_DEVICE void sum_each(Keys<N> const& scores, int (&sums)[kGroups], std::integer_sequence<int, Group...>) {
    ((sums[Group] = sum_of_group<Group * kSize>(scores)), ...);
  }

  // Looks only at the runs that reach into the group.
  template <int Begin>
  static MOE_DEVICE int sum_of_group(Keys<N> const& scores) {
    constexpr int kStride = Row::kLanes * Row::kRun, kFirst = Begin / kStride * Row::kRun;
    constexpr int kCount = ceil_div(Begin + kSize, kStride) * Row::kRun - kFirst;
    Keys<kCount> members = scores.template slice<kCount>(kFirst);
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (!Row::within(kFirst + i, Begin, Begin + kSize)) members.at[i] = -INFINITY;
    }
    return sum_of_best<Row::kLanes>(members);
  }

  // An ordered sum is never INT_MIN.
  static MOE_DEVICE bool precedes(int other_sum, int other, int sum, int group) {
    return other_sum > sum - (other < group);
  }
};

}  // namespace moe_gate
