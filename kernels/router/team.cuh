// A whole CTA routes one token. A lone warp would take a microsecond or more over a wide row.
//
//   1. Every four threads hold a chunk of the row. They rank its maximum among those of the other chunks.
//   2. The row's best K lie in the best K chunks, and reach the K-th maximum. Such values go to a short list.
//   3. Eight threads rank each entry of the list.
//
// The first warp then weighs and stores as `Selector` does, so the results have the same bits.
#pragma once

#include "router/selector.cuh"

namespace moe_gate {

constexpr int kTeamThreads = 256;

// Each thread of the team holds a run of `Values` columns.
template <int Values>
struct TeamRow : RowLayout<32, Values, Values> {
  static constexpr int kColumns = kTeamThreads * Values;
  static MOE_DEVICE int column(int i) { return threadIdx.x * Values + i; }
  static MOE_DEVICE bool within(int i, int begin, int end) {
    return (begin == 0 || column(i) >= begin) && (kColumns <= end || column(i) < end);
  }
};

template <class Rule>
class Team {
  static constexpr int kExperts = Rule::kExperts, K = Rule::kTopK, N = ceil_pow2(ceil_div(kExperts, kTeamThreads));
  static constexpr int kChunks = round_up(most(K, ceil_div(kExperts, 4 * N)), 8);
  using Score = typename Rule::Score;
  using Priority = moe_gate::Priority<16>;

 public:
  using Row = TeamRow<N>;
  using Tables = ExpertTables<Rule, Row::kColumns>;

  // A team sums no softmax, since its order would differ from a warp's. moe_gate/cuda/router/team.py has these
  // conditions too.
  static_assert(K <= 32 && Rule::kGroups == 1 && !Rule::kHistogram && !(Score::kNeedsRow && Rule::kSelectionBias));

  static bool can_route(Arguments const& args) {
    return args.is_inference() && (args.weighting.renormalize || !Score::kNeedsRow);
  }

  // The same arguments if `can_route`, and the compiler knows it.
  static MOE_DEVICE Arguments as_routable(Arguments const& args) {
    Arguments known = args.for_inference();
    if (Score::kNeedsRow) known.weighting.renormalize = true;
    return known;
  }

  struct Shared {
    Tables tables;
    WarpScratch<Rule, Row> scratch;
    alignas(16) Priority chunks[kChunks], priorities[round_up(4 * N * K, 32)];
    float logits[round_up(4 * N * K, 32)];
    float bound;
    int length;
  };

  MOE_DEVICE Team(Arguments const& args, Shared& shared, Alone& alone)
      : shared_(shared), selector_(args, shared.tables, &shared.scratch, {int(threadIdx.x % 32), 32}, alone) {}

  MOE_DEVICE void route(float (&z)[N], int index) {
    Token token = selector_.prepare(z, index);
    Keys<N> keys;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      float key = z[i];
      if (Rule::kSelectionBias) key = __fadd_rn(Score::scaled(key, 0.f), shared_.tables.selection_bias[Row::column(i)]);
      keys.at[i] = Row::within(i, 0, kExperts) ? key : -INFINITY;
    }
    bool eligible = is_in_best_chunks(keys) & Row::within(0, 0, kExperts);
    eligible = token.real ? eligible : Row::column(0) < K;  // An unwanted row is often all ties.
    shortlist(keys, z, eligible);
    rank();
    if (__shfl_sync(kWholeWarp, threadIdx.x / 32, 0) == 0) selector_.finish(token);
  }

 private:
  // Step 1.
  MOE_DEVICE bool is_in_best_chunks(Keys<N> const& keys) {
    using Chunk = RowLayout<4, 1, 1>;
    int chunk = threadIdx.x / 4, count[1] = {};
    float max = Chunk::max(best_of<1>(keys).at[0]);
    Priority ours = Priority::of(max, chunk, chunk * 4 * N < kExperts), others[kChunks / 4];
    if (Chunk::lane() == 0 && chunk < kChunks) shared_.chunks[chunk] = ours;
    if (threadIdx.x == 0) shared_.length = 0;
    __syncthreads();
    MOE_UNROLL
    for (int i = 0; i < kChunks / 4; i += 2)
      memcpy(others + i, __builtin_assume_aligned(shared_.chunks + 4 * i + 2 * Chunk::lane(), 16), 16);
    count_preceding(others, {ours}, count);
    int rank = Chunk::reduce(count[0], [](int a, int b) { return a + b; });
    if (rank == K - 1 && Chunk::lane() == 0) shared_.bound = max;
    __syncthreads();
    return rank < K;
  }

  // Step 2. The order of the list differs from run to run, and changes no rank.
  MOE_DEVICE void shortlist(Keys<N> const& keys, float const (&z)[N], bool eligible) {
    auto found = Subset<N>::where([&](int i) {
      return eligible & !(keys.at[i] < shared_.bound) & (kExperts % N == 0 || Row::column(i) < kExperts);
    });
    int slot = found.size() ? atomicAdd(&shared_.length, found.size()) : 0;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      Priority priority = Priority::of(keys.at[i], Row::column(i), true);
      if (found.has(i)) shared_.priorities[slot] = priority, shared_.logits[slot] = z[i];
      slot += found.has(i);
    }
    __syncthreads();
  }

  // Step 3.
  MOE_DEVICE void rank() {
    using Helpers = RowLayout<8, 4, 4>;
    int length = shared_.length, first = 0;
    MOE_NO_UNROLL
    do {
      int slot = first + threadIdx.x / 8, count = 0, others = 0;
      Priority ours = shared_.priorities[slot];
      Entry entry{shared_.logits[slot], ours.id()};
      MOE_NO_UNROLL
      do {
        Priority four[4];
        memcpy(four, __builtin_assume_aligned(shared_.priorities + others + Helpers::column(0), 16), sizeof(four));
        MOE_UNROLL
        for (int i = 0; i < 4; ++i) count += (others + Helpers::column(i) < length) & four[i].precedes(ours);
      } while ((others += 32) < length);
      int rank = Helpers::reduce(count, [](int a, int b) { return a + b; });
      if (slot < length && rank < K && Helpers::lane() == 0) shared_.scratch.lists[0].entries[rank] = entry;
    } while ((first += 32) < length);
    __syncthreads();
  }

  Shared& shared_;
  Selector<Rule, Row, Tables> selector_;
};

}  // namespace moe_gate
