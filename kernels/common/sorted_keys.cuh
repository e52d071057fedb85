// Sorting networks on keys in registers: branch-free, best first, NaN before all.
// The compiler drops whatever feeds only unused outputs, so asking for the best few costs less than a full sort.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

// Another type of key brings its own pair of these.
MOE_DEVICE float better(float a, float b) { return max_nan(a, b); }
MOE_DEVICE float worse(float a, float b) { return fminf(a, b); }

template <int N, class Key = float>
struct Keys {
  Key at[most(N, 1)];

  // `Count` keys from `first` on, `Step` apart.
  template <int Count, int Step = 1>
  MOE_DEVICE Keys<Count, Key> slice(int first = 0) const {
    Keys<Count, Key> part;
    MOE_UNROLL
    for (int i = 0; i < Count; ++i) part.at[i] = at[first + i * Step];
    return part;
  }
};

// Batcher's merge: after merging the even and the odd places apart, only neighbours can be out of order.
template <int A, int B, class Key>
MOE_DEVICE Keys<A + B, Key> merged(Keys<A, Key> const& a, Keys<B, Key> const& b) {
  if constexpr (A == 0) {
    return b;
  } else if constexpr (B == 0) {
    return a;
  } else if constexpr (A + B == 2) {
    return {better(a.at[0], b.at[0]), worse(a.at[0], b.at[0])};
  } else {
    constexpr int kOdd = A / 2 + B / 2, kEven = A + B - kOdd;
    auto even = merged(a.template slice<A - A / 2, 2>(0), b.template slice<B - B / 2, 2>(0));
    auto odd = merged(a.template slice<A / 2, 2>(1), b.template slice<B / 2, 2>(1));
    Keys<A + B, Key> all;
    all.at[0] = even.at[0];
    all.at[A + B - 1] = kEven == kOdd ? odd.at[kOdd - 1] : even.at[kEven - 1];  // unless it has a neighbour, below
    MOE_UNROLL
    for (int i = 0; i < least(kOdd, kEven - 1); ++i) {
      all.at[2 * i + 1] = better(odd.at[i], even.at[i + 1]);
      all.at[2 * i + 2] = worse(odd.at[i], even.at[i + 1]);
    }
    return all;
  }
}

// A thread's best `Count` keys, or all if it has fewer.
template <int Count, int N, class Key>
MOE_DEVICE Keys<least(Count, N), Key> best_of(Keys<N, Key> const& keys) {
  if constexpr (N <= 1) {
    return keys;
  } else {
    auto both =
        merged(best_of<Count>(keys.template slice<N / 2>()), best_of<Count>(keys.template slice<N - N / 2>(N / 2)));
    return both.template slice<least(Count, N)>();
  }
}

// A butterfly that merges the sorted keys of `Lanes` neighbouring lanes. Each merged list of `lanes` lanes is cut to
// Depth::of(lanes) keys.
template <int Lanes, class Depth, int Step = 1, int N>
MOE_DEVICE auto merged_across(Keys<N> const& mine) {
  if constexpr (Step == Lanes) {
    return mine;
  } else {
    Keys<N> theirs;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) theirs.at[i] = __shfl_xor_sync(kWholeWarp, mine.at[i], Step);
    return merged_across<Lanes, Depth, 2 * Step>(
        merged(mine, theirs).template slice<least(2 * N, Depth::of(2 * Step))>());
  }
}

}  // namespace moe_gate
