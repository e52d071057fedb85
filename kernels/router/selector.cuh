// The routing rule, from a row of raw logits in registers to ids and weights in global memory.
// Every forward kernel selects through this one class, whatever its row layout.
#pragma once

#include "router/float32.cuh"
#include "router/groups.cuh"
#include "router/histogram.cuh"
#include "router/scores.cuh"
#include "router/stats.cuh"

namespace moe_gate {

// The threads of a CTA that select together.
struct ThreadGroup {
  int thread, size;
};

// Per-expert shared memory. `Columns` of the linear bias are this CTA's.
template <class Rule, int Columns, int Parts = 1>
struct alignas(16) ExpertTables {
  float bias[Rule::kPlainLogits ? 4 : Columns];
  float selection_bias[Rule::kSelectionBias ? Columns * Parts : 4];
  int counts[Rule::kExperts];

  // Starts the biases on their way, ahead of the weight's much longer stream.
  static MOE_DEVICE void prefetch(Arguments const& args, int thread) {
    auto pull = [&](void const* vector, Dtype dtype) {
      int bytes = Rule::kExperts * (dtype == Dtype::kFloat32 ? 4 : 2);
      if (vector && 32 * thread < bytes) prefetch_line(static_cast<char const*>(vector) + 32 * thread);
    };
    pull(args.bias, args.bias_dtype);
    if (Rule::kSelectionBias) pull(args.selection_bias, args.selection_bias_dtype);
  }

  // The group must synchronise before selecting. If it has `Threads` threads or more, it waits for memory only once.
  template <int Threads>
  MOE_DEVICE void fill(Arguments const& args, int first_expert, ThreadGroup group) {
    if (!Rule::kPlainLogits && args.bias) copy<Threads>(bias, args.bias, args.bias_dtype, first_expert, group);
    if (Rule::kSelectionBias) copy<Threads>(selection_bias, args.selection_bias, args.selection_bias_dtype, 0, group);
    if (args.stats.records) {
      MOE_NO_UNROLL
      for (int e = group.thread; e < Rule::kExperts; e += group.size) counts[e] = 0;
    }
  }

 private:
  template <int Threads, int Size>
  static MOE_DEVICE void copy(float (&table)[Size], void const* vector, Dtype dtype, int first, ThreadGroup group) {
    constexpr int kAtOnce = least(8, ceil_div(Size, Threads));
    bool is_wide = dtype == Dtype::kFloat32;
    MOE_NO_UNROLL
    for (int i = group.thread; i < Size; i += kAtOnce * group.size) {
      uint32_t bits[kAtOnce];  // One code for all dtypes is a third as long.
      MOE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        unsigned at = least(first + i + n * group.size, Rule::kExperts - 1);
        asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p ld.global.u32 %0, [%2]; @!p ld.global.u16 %0, [%2]; }"
                     : "=r"(bits[n])
                     : "r"(int(is_wide)), "l"(static_cast<char const*>(vector) + (at << (1 + is_wide)))
                     : "memory");
      }
      MOE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        float bf16 = Codec<Dtype::kBFloat16>::decode(bits[n]), f16 = Codec<Dtype::kFloat16>::decode(bits[n]);
        float value = is_wide ? __uint_as_float(bits[n]) : dtype == Dtype::kBFloat16 ? bf16 : f16;
        if (i + n * group.size < Size) table[i + n * group.size] = value;
      }
    }
  }
};

// Per-warp shared memory. It is one type for all layouts of `Columns` over `Lanes`.
template <class Rule, int Lanes, int Columns, int Parts>
union ScratchFor {
  static constexpr int kInbox = round_up((Parts - 1) * Rule::kTopK, 2);  // the other parts' best, ahead of our list
  Shortlist<kInbox / 4 * 4 + shortlist_room(Rule::kTopK, Lanes)> lists[32 / Lanes];  // It has two spare entries.
  WarpSums<Columns> sums;
};

template <class Rule, class Row, int Parts = 1>
using WarpScratch = ScratchFor<Rule, Row::kLanes, Row::kColumns, Parts>;

// A CTA that holds whole rows. See peers.cuh for one that holds a part.
struct Alone {
  static constexpr int kParts = 1;
  MOE_DEVICE int part() const { return 0; }
  MOE_DEVICE void merge(OnlineSoftmax&) {}
  MOE_DEVICE float sum(float x) { return x; }
  MOE_DEVICE float max(float x) { return x; }
  MOE_DEVICE Entry broadcast(Entry entry, int) { return entry; }
};

struct Token {
  int64_t index;
  bool present;           // not past the end of the batch
  bool real;              // and not masked
  OnlineSoftmax softmax;  // over all experts, if anything needs it
};

template <class Rule, class Row, class Tables, class Peers = Alone>
class Selector {
  static constexpr int N = Row::kValues, K = Rule::kTopK, kExperts = Rule::kExperts, kParts = Peers::kParts;
  static constexpr bool kGrouped = Rule::kGroups > 1, kScoresChoose = Rule::kSelectionBias || kGrouped;
  static_assert(kParts == 1 || !kGrouped, "groups are ranked within one CTA");
  static_assert(!Rule::kHistogram || (Rule::kSelectionBias && !kGrouped && K < kExperts));
  using Score = typename Rule::Score;
  using Group = Groups<Rule, Row>;
  using Top = TopK<Row, K, least(Row::kColumns, kExperts / Rule::kGroups * Rule::kTopGroups),
                   Group::kOnePerLane ? ceil_div(Rule::kGroups, Rule::kTopGroups) : 1>;
  using Slots = StridedRow<least(Row::kLanes, ceil_pow2(K)), K>;  // the K chosen, in a row's first lanes

 public:
  using Scratch = WarpScratch<Rule, Row, kParts>;

  // The best K after `choose`, `merge` or a replay.
  MOE_DEVICE Entry* chosen() const { return list_; }

  // Where the other parts leave their best K for `merge`.
  MOE_DEVICE Entry* inbox() const { return list_ - (kParts - 1) * K; }

  // `scratch` has one element for each warp of the group.
  MOE_DEVICE Selector(Arguments const& args, Tables& tables, Scratch* scratch, ThreadGroup group, Peers& peers)
      : args_(args),
        tables_(tables),
        scratch_(scratch),
        group_(group),
        peers_(peers),
        list_(scratch[group.thread / 32].lists[Row::row_in_warp()].entries + Scratch::kInbox),
        changes_logits_(!Rule::kPlainLogits && (bool(args.bias) | (args.rounding != Dtype::kFloat32))),
        wants_softmax_((Score::kNeedsRow & !args.weighting.renormalize) | bool(args.stats.records) | replays()),
        is_bare_(!(changes_logits_ | wants_softmax_ | bool(args.mask) | bool(args.logits))),
        for_training_(bool(args.picked) | bool(args.stats.records)) {}

  // Routes one token for each row of the warp, overwriting `z`. Tokens past the end of the batch are ignored.
  // A thread that holds a whole row may know the `maxima` of its blocks, if nothing will change the logits.
  template <bool kMayReplay = true, int Blocks = 0>
  MOE_DEVICE void route(float (&z)[N], int64_t index, Keys<Blocks> const& maxima = {}) {
    static_assert(!Blocks || (Row::kLanes == 1 && Rule::kPlainLogits && !Rule::kSoftcap && !kScoresChoose));
    Token token = prepare(z, index, maxima);
    if (kMayReplay && replays()) replay(z, token);
    else choose(z, token, maxima);
    if constexpr (Rule::kHistogram) add_to_histogram(z, token, 0);
    finish(token);
    add_statistics(z, token);
  }

  // Turns raw accumulators into the rule's logits, and stores them if asked.
  template <int Blocks = 0>
  MOE_DEVICE Token prepare(float (&z)[N], int64_t index, Keys<Blocks> const& maxima = {}) {
    Token token{index, index < args_.tokens};
    token.real = token.present;
    auto read_mask = [&] {
      if (args_.mask) token.real = token.present && args_.mask[index];
    };
    auto cap = [&] {
      float cap = args_.weighting.softcap, inverse = 1.f / cap;
      each([&](int i) { z[i] = __fmul_rn(cap, tanhf(z[i] * inverse)); });
    };
    auto hide_padding = [&] { each([&](int i) { z[i] = is_expert(i) ? z[i] : -INFINITY; }); };
    constexpr bool kRanksBySoftmax = Score::kNeedsRow && kScoresChoose;

    if constexpr (Rule::kFloat32Weight) {
      read_mask();
      auto expert_of = [&](int i) { return is_expert(i) ? first_expert() + Row::column(i) : -1; };
      recompute_nans(args_, z, index, token.real, expert_of);
    }
    if (Rule::kPlainLogits && Rule::kSoftcap) cap();
    if (Rule::kPlainLogits) hide_padding();
    if (kRanksBySoftmax || Rule::kSoftcap || N > 32 || !is_bare_) {
      if (!Rule::kFloat32Weight) read_mask();
      if constexpr (!Rule::kPlainLogits) {
        if (args_.bias) each([&](int i) { z[i] = __fadd_rn(z[i], tables_.bias[Row::column(i)]); });
        if (args_.rounding == Dtype::kBFloat16) each([&](int i) { z[i] = rounded<Dtype::kBFloat16>(z[i]); });
        if (args_.rounding == Dtype::kFloat16) each([&](int i) { z[i] = rounded<Dtype::kFloat16>(z[i]); });
        if (Rule::kSoftcap) cap();
        hide_padding();
      }
      if (args_.logits && token.present) store_logits(z, token);
      if (kRanksBySoftmax || wants_softmax_) {
        if constexpr (Blocks) token.softmax.update_with_max(z, best_of<1>(maxima).at[0], [](int, float) {});
        else token.softmax.template update<Row>(z, [](int, float) {});
        token.softmax.template finish<Row>();
        peers_.merge(token.softmax);
      }
    }
    if (!Rule::kPlainLogits) hide_padding();
    return token;
  }

  // Lists the best K of this CTA's experts.
  template <int Blocks = 0>
  MOE_DEVICE void choose(float const (&z)[N], Token const& token, Keys<Blocks> const& maxima = {}) {
    Keys<N> keys;
    if constexpr (kScoresChoose) {
      each([&](int i) { keys.at[i] = biased_score(z[i], first_expert() + Row::column(i), token); });
    }
    Subset<N> eligible = Subset<N>::where([&](int i) { return is_expert(i); });
    if constexpr (kGrouped) eligible = Group::in_best(keys);
    if constexpr (!Rule::kSelectionBias) each([&](int i) { keys.at[i] = z[i]; });
    int length = Top::gather(keys.at, z, eligible, !token.real, first_expert(), list_, maxima);
    Top::template rank<least(Top::kRoom, round_up(kExperts, 4))>(list_, length, key_of(token));
  }

  // Lists the best K of the best K of every part, which are in order.
  MOE_DEVICE void merge(Token const& token) { Top::template merge<kParts>(inbox(), list_, key_of(token)); }

  // Weighs the listed experts and stores them.
  MOE_DEVICE void finish(Token const& token) {
    int ids[Slots::kValues];
    float z[Slots::kValues], weights[Slots::kValues];
    MOE_UNROLL
    for (int j = 0; j < Slots::kValues; ++j) {
      Entry entry = list_[least(Slots::column(j), K - 1)];
      z[j] = entry.logit;
      ids[j] = token.real ? entry.id : Slots::column(j);
    }
    float max;
    if constexpr (Row::kLanes == 32 && K <= 16) {  // A lone warp reads them all sooner than it could shuffle.
      Keys<K> all;
      MOE_UNROLL
      for (int k = 0; k < K; ++k) all.at[k] = list_[k].logit;
      max = best_of<1>(all).at[0];
    } else {
      max = largest<Slots, K>(z);
    }
    __syncwarp();
    weigh<Score, Slots, K>(z, max, weights, args_.weighting.renormalize, token.softmax);
    auto each_slot = [&](auto body) {
      MOE_UNROLL
      for (int j = 0; j < Slots::kValues; ++j) {
        bool ours = token.present && Row::lane() < Slots::kLanes && Slots::within(j, 0, K);
        body(j, ours, token.index * K + Slots::column(j));
      }
    };
    each_slot([&](int j, bool ours, int64_t at) {
      bool wide = args_.weighting.int64_ids;
      int* id = static_cast<int*>(args_.ids) + at * (1 + wide);
      asm volatile(
          "{ .reg .pred wide, narrow; setp.ne.s32 wide, %0, 0; setp.ne.s32 narrow, %1, 0;\n"
          "@wide st.global.v2.s32 [%2], {%3, 0}; @narrow st.global.s32 [%2], %3; }" ::"r"(int(ours & wide)),
          "r"(int(ours & !wide)), "l"(id), "r"(ids[j]));
      store_if(ours, args_.weights_dtype, args_.weights, at, token.real ? weights[j] * args_.weighting.scale : 0.f);
    });
    if (N <= 32 && !for_training_) return;
    each_slot([&](int j, bool ours, int64_t at) {
      if (ours && args_.picked) args_.picked[at] = token.real ? z[j] : 0.f;
      if (ours && args_.stats.records && token.real) atomicAdd(&tables_.counts[ids[j]], 1);
    });
  }

  // Counts how far each score lies below the token's cutoff, which is the best key that was not chosen. All parts call
  // it, when part `owner` has listed the row's best K.
  MOE_DEVICE void add_to_histogram(float const (&z)[N], Token const& token, int owner) {
    // A NaN is listed first. No key is below it, so such a token gets no cutoff.
    Entry last = list_[0];
    if (peers_.part() == owner) {
      last = isnan(key_of(token)(last)) ? last : list_[K - 1];
      last.logit = key_of(token)(last);
    }
    last = peers_.broadcast(last, owner);
    int first = first_expert() + Row::column(0);
    float scores[N], cutoff = -INFINITY;
    each([&](int i) {
      int expert = first + Row::first_column(i);
      scores[i] = score<Score>(z[i], token.softmax);
      float key = __fadd_rn(scores[i], tables_.selection_bias[expert]);
      bool is_left = (key < last.logit) | ((key == last.logit) & (expert > last.id));
      cutoff = is_left & is_expert(i) ? fmaxf(cutoff, key) : cutoff;
    });
    cutoff = peers_.max(Row::max(cutoff));
    Histogram<kExperts> histogram(args_.histogram + first * kBins, tables_.selection_bias);
    bool counts = token.real && isfinite(cutoff);
    each([&](int i) { histogram.add_if(counts && is_expert(i), Row::first_column(i), cutoff - scores[i]); });
  }

  // Adds the token to the statistics, overwriting `z`.
  MOE_DEVICE void add_statistics(float (&z)[N], Token const& token) {
    if (!args_.stats.records) return;
    float sum = 0.f;
    each([&](int i) { sum += z[i] = Score::scaled(z[i], token.softmax.max); });
    float factor = reciprocal(Score::kNeedsRow ? token.softmax.sum : peers_.sum(Row::sum(sum)));
    each([&](int i) { z[i] = token.real ? z[i] * factor : 0.f; });
    sums_.add_shares(z);
    if (token.real && peers_.part() == 0) sums_.add_token(token.softmax.log_sum_exp());
  }

  // Writes the statistics of the group's tokens as one record. `sync` is a barrier for the group.
  template <class Sync>
  MOE_DEVICE void write_record(int index, Sync sync) {
    if (!args_.stats.records) return;
    sums_.store(scratch_[group_.thread / 32].sums);
    sync();
    auto& records = *reinterpret_cast<Records<kExperts>*>(args_.stats.records);
    auto over_warps = [&](auto field) {
      auto sum = field(scratch_[0].sums);
      for (int warp = 1; warp < group_.size / 32; ++warp) sum += field(scratch_[warp].sums);
      return sum;
    };
    MOE_NO_UNROLL
    for (int e = group_.thread; e < kExperts; e += group_.size) {
      int column = e - first_expert();
      bool ours = column >= 0 && column < Row::kColumns;
      records[index].shares[e] = ours ? over_warps([&](auto const& sums) { return sums.shares[column]; }) : 0.f;
      records[index].counts[e] = tables_.counts[e];
    }
    if (group_.thread == group_.size - 1) {
      records[index].z_squares = over_warps([](auto const& sums) { return sums.z_squares; });
      records[index].tokens = over_warps([](auto const& sums) { return sums.tokens; });
      if (index == 0) records.arrivals = 0;
    }
    sync();
  }

 private:
  template <class Body>
  static MOE_DEVICE void each(Body body) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) body(i);
  }

  MOE_DEVICE bool replays() const { return !Rule::kHistogram && args_.replay; }
  MOE_DEVICE int first_expert() const { return peers_.part() * Row::kColumns; }

  // False in a tile's padding, which only the last part has.
  MOE_DEVICE bool is_expert(int i) const {
    return Row::within(i, 0, kExperts - (kParts - 1) * Row::kColumns) || peers_.part() < kParts - 1;
  }

  MOE_DEVICE float biased_score(float z, int expert, Token const& token) const {
    float s = score<Score>(z, token.softmax);
    return Rule::kSelectionBias ? __fadd_rn(s, tables_.selection_bias[expert]) : s;
  }

  MOE_DEVICE auto key_of(Token const& token) const {
    return [&](Entry entry) { return Rule::kSelectionBias ? biased_score(entry.logit, entry.id, token) : entry.logit; };
  }

  MOE_DEVICE void store_logits(float const (&z)[N], Token const& token) const {
    constexpr int kWidth = kExperts % Row::kVector == 0 ? Row::kVector : 1;
    with_codec(args_.logits_dtype, [&](auto codec) {
      using Bits = typename decltype(codec)::Bits;
      Bits* row = static_cast<Bits*>(args_.logits) + token.index * kExperts + first_expert() + Row::column(0);
      MOE_UNROLL
      for (int i = 0; i < N; i += kWidth) {
        Vector<kWidth, Bits> part;
        MOE_UNROLL
        for (int j = 0; j < kWidth; ++j) part.at[j] = codec.encode(token.real ? z[i + j] : 0.f);
        if (is_expert(i)) *reinterpret_cast<decltype(part)*>(row + Row::first_column(i)) = part;
      }
    });
  }

  // Lists the given experts in place of the best.
  MOE_DEVICE void replay(float const (&z)[N], Token const& token) {
    bool stray = false;
    for (int k = Row::lane(); k < K; k += Row::kLanes) {
      int64_t id = token.real ? args_.replay[token.index * K + k] : k;
      stray |= id < 0 || id >= kExperts;
      list_[k].id = int(id);
    }
    // The host has queued an assertion with a message ahead of us. If single lanes could trap, the compiler would test
    // for a split warp at every shuffle and vote of the kernel.
    if (__any_sync(kWholeWarp, stray)) __trap();
    __syncwarp();
    MOE_NO_UNROLL
    for (int k = 0; k < K; ++k) {
      int id = list_[k].id;
      each([&](int i) {
        if (Row::column(i) == id) list_[k].logit = z[i];
      });
    }
    __syncwarp();
  }

  Arguments const& args_;
  Tables& tables_;
  Scratch* scratch_;
  ThreadGroup group_;
  Peers& peers_;
  Entry* list_;
  // A lone warp pays some 40 cycles for each branch around an option, so they are tested in bunches. A thread with
  // more than 32 logits has no registers to spare for that.
  bool changes_logits_;
  bool wants_softmax_;  // also under replay, where the row's maximum is how a NaN among the other experts is noticed
  bool is_bare_, for_training_;
  RunningSums<Row> sums_;
};

}  // namespace moe_gate
