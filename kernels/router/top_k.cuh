// The exact top K of a row that lies in registers: the first K of a stable descending sort, NaN first.
//
// Carrying ids through a sorting network costs some 26 instructions a value. This takes about 6:
//   1. bound    Each thread sorts the maxima of a few chunks of its values, without ids, and the lanes merge their
//               lists. The K-th best maximum is a lower bound on the K-th best value, and a close one.
//   2. gather   The few values that reach the bound go, with their ids, to a short list in shared memory.
//   3. rank     Each counts how many of the others precede it.
// Only when many values tie does the list overflow; a slower scan then finds exactly K.
#pragma once

#include "common/row.cuh"

namespace moe_gate {

struct alignas(8) Entry {
  float logit;
  int id;
};

// A subset of a thread's N values.
template <int N>
struct Subset {
  static constexpr int kWords = ceil_div(N, 32);
  unsigned words[kWords] = {};

  template <class Predicate>
  static MOE_DEVICE Subset where(Predicate predicate) {
    Subset subset;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) subset.words[i / 32] |= unsigned(predicate(i)) << (i % 32);
    return subset;
  }

  MOE_DEVICE bool has(int i) const { return words[i / 32] >> (i % 32) & 1; }

  MOE_DEVICE int size() const {
    int size = 0;
    MOE_UNROLL
    for (int w = 0; w < kWords; ++w) size += __popc(words[w]);
    return size;
  }

  MOE_DEVICE void add_if(bool condition, Subset const& other) {
    MOE_UNROLL
    for (int w = 0; w < kWords; ++w) words[w] |= condition ? other.words[w] : 0u;
  }
};

// A thread's best `Depth` keys, sorted without a branch. Call `insert` from unrolled loops only.
template <int Depth>
struct BestKeys {
  float keys[Depth];
  int filled = 0;

  MOE_DEVICE void insert(float key) {
    MOE_UNROLL
    for (int d = 0; d < Depth; ++d) {
      if (d < filled) {
        float lower = fminf(keys[d], key);
        keys[d] = max_nan(keys[d], key);
        key = lower;
      } else if (d == filled) {
        keys[d] = key;
      }
    }
    ++filled;
  }

  // Merges the lanes' lists, calling take(key) on the row's best `Count`, best first.
  // Unless `kKeepTies`, equal keys of several lanes are taken as one, which saves a vote. NaN follows the last key.
  template <class Row, int Count, bool kKeepTies, class Take>
  MOE_DEVICE void merge(Take take) const {
    int queue[Depth];
    MOE_UNROLL
    for (int d = 0; d < Depth; ++d) queue[d] = d < filled ? to_ordered(keys[d]) : INT_MIN;
    MOE_UNROLL
    for (int round = 0; round < Count; ++round) {
      int best = Row::max(queue[0]);
      take(from_ordered(best));
      if (round + 1 == Count) break;
      bool mine = queue[0] == best;
      if (kKeepTies) mine = (Row::ballot(mine) & ((2u << Row::lane()) - 1)) == 1u << Row::lane();
      MOE_UNROLL
      for (int d = 0; d < Depth; ++d) queue[d] = !mine ? queue[d] : d + 1 < Depth ? queue[d + 1] : INT_MIN;
    }
  }
};

// Room for the K values and for those that only reach the bound: an overflow takes under 1 random row in 5,000.
constexpr int shortlist_room(int k, int lanes) { return round_up(most(2 * k, k + 6), most(4, lanes)); }

// One row's list. The two spare entries stagger the rows of a warp across the banks.
template <int Room>
struct alignas(16) Shortlist {
  Entry entries[Room + 2];
};

// The order of (key, id) as one 64-bit word: larger is better, and 0 is worse than any.
struct alignas(8) Priority {
  unsigned low = 0, high = 0;

  Priority() = default;
  MOE_DEVICE Priority(float key, int id) {
    unsigned bits = unsigned(to_ordered(key)) ^ 0x80000000u;
    high = bits >> 16;
    low = bits << 16 | (0xffff - id);
  }

  // The word is also a positive double, which Hopper compares in one instruction on an otherwise idle pipe.
  MOE_DEVICE bool precedes(Priority other) const {
#if __CUDA_ARCH__ == 900
    return __hiloint2double(high, low) > __hiloint2double(other.high, other.low);
#else
    return (uint64_t(high) << 32 | low) > (uint64_t(other.high) << 32 | other.low);
#endif
  }
};

template <class Row, int K>
struct TopK {
  static constexpr int N = Row::kValues, kRoom = shortlist_room(K, Row::kLanes);
  using Values = float[N];

  // Steps 1 and 2: fills `list` with (logit, first_id + column) of a superset of the best K eligible keys, and
  // returns its length. A row whose result is `unwanted`, often all ties, lists its first K columns instead.
  static MOE_DEVICE int gather(Values const& keys, Values const& logits, Subset<N> const& eligible, bool unwanted,
                               int first_id, Entry* list) {
    Subset<N> found = eligible;
    if constexpr (Row::kColumns > kRoom) {
      found = reaching(keys, eligible, lower_bound(keys, eligible));
      if (unwanted) found = Subset<N>::where([](int i) { return Row::within(i, 0, K); });
    }
    int length, slot = Row::prefix_sum(found.size(), length);
    if constexpr (Row::kColumns > kRoom) {
      if (__builtin_expect(__any_sync(kWholeWarp, length > kRoom), false)) {
        found = scan(keys, found);
        slot = Row::prefix_sum(found.size(), length);
      }
    }
    append(logits, found, first_id, list + slot);
    __syncwarp();
    return length;
  }

  // Step 3: calls put(rank, entry) for the best K of `length` <= Room entries. `scratch` may be `entries`,
  // and `put` may write to either.
  template <int Room, class KeyOf, class Put>
  static MOE_DEVICE void rank(Entry const* entries, int length, Entry* scratch, KeyOf key_of, Put put) {
    constexpr int kMine = Room / Row::kLanes;
    static_assert(Room % Row::kLanes == 0 && Room % 4 == 0);
    Entry mine[kMine];
    Priority priorities[kMine];
    int ranks[kMine] = {};
    MOE_UNROLL
    for (int j = 0; j < kMine; ++j) {
      int slot = j * Row::kLanes + Row::lane();
      mine[j] = slot < length ? entries[slot] : Entry{0.f, 0};
      Priority priority(key_of(mine[j]), mine[j].id);
      priorities[j] = slot < length ? priority : Priority();
      scratch[slot] = {__uint_as_float(priorities[j].low), int(priorities[j].high)};
    }
    int longest = Row::kLanes == 32 ? length : __reduce_max_sync(kWholeWarp, length);
    __syncwarp();
    MOE_NO_UNROLL
    for (int first = 0; first < longest; first += 4) {
      Priority others[4];
      memcpy(others, __builtin_assume_aligned(scratch + first, 16), sizeof(others));
      MOE_UNROLL
      for (int n = 0; n < 4 * kMine; ++n) {
        if (others[n / kMine].precedes(priorities[n % kMine])) ++ranks[n % kMine];
      }
    }
    __syncwarp();
    // An empty slot is preceded by all `length` >= K entries.
    MOE_UNROLL
    for (int j = 0; j < kMine; ++j) {
      if (ranks[j] < K) put(ranks[j], mine[j]);
    }
    __syncwarp();
  }

 private:
  // With 4K chunks to a row, few of the best K share one. Chunks are strided, so that each meets every group.
  static MOE_DEVICE float lower_bound(Values const& keys, Subset<N> const& eligible) {
    constexpr int kChunks = least(N, ceil_div(4 * K, Row::kLanes));
    BestKeys<least(kChunks, ceil_div(3 * K, 2 * Row::kLanes) + 2)> maxima;
    MOE_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      float max = eligible.has(chunk) ? keys[chunk] : -INFINITY;
      MOE_UNROLL
      for (int i = chunk + kChunks; i < N; i += kChunks) max = eligible.has(i) ? max_nan(max, keys[i]) : max;
      maxima.insert(max);
    }
    float bound;
    maxima.template merge<Row, K, false>([&](float key) { bound = key; });
    return bound;
  }

  // The keys that are not below the bound, which a NaN on either side is not.
  static MOE_DEVICE Subset<N> reaching(Values const& keys, Subset<N> const& eligible, float bound) {
    Subset<N> found;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      // Two instructions, where the compiler's own take three.
      asm("{ .reg .pred p; setp.geu.f32 p, %1, %2; @p add.u32 %0, %0, %3; }"
          : "+r"(found.words[i / 32])
          : "f"(keys[i]), "f"(bound), "r"(1u << (i % 32)));
    }
    MOE_UNROLL
    for (int w = 0; w < Subset<N>::kWords; ++w) found.words[w] &= eligible.words[w];
    return found;
  }

  // Exactly the best K of `among`, one pass over the values for each.
  static MOE_DEVICE Subset<N> scan(Values const& keys, Subset<N> among) {
    Subset<N> found;
    MOE_NO_UNROLL
    for (int round = 0; round < K; ++round) {
      int best = INT_MIN, at = 0;
      MOE_UNROLL
      for (int i = 0; i < N; ++i) {
        float key = keys[i];
        asm volatile("" : "+f"(key));  // hoisting the conversion out of the rounds would take N more registers
        if (int ordered = to_ordered(key); among.has(i) && ordered > best) best = ordered, at = i;
      }
      int bid = best == Row::max(best) ? -Row::column(at) : INT_MIN;
      bool won = bid == Row::max(bid);
      MOE_UNROLL
      for (int w = 0; w < Subset<N>::kWords; ++w) {
        unsigned bit = won && at / 32 == w ? 1u << (at % 32) : 0u;
        found.words[w] |= bit;
        among.words[w] &= ~bit;
      }
    }
    return found;
  }

  static MOE_DEVICE void append(Values const& logits, Subset<N> const& found, int first_id, Entry* slots) {
    constexpr bool kFewValues = N <= 16;
    Entry* next = slots;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (!found.has(i)) continue;
      if (kFewValues) *next++ = {logits[i], first_id + Row::column(i)};
      else next++->logit = logits[i];
    }
    // Registers cannot be indexed, so logits take a pass over all values. Ids need only the set bits.
    if constexpr (!kFewValues) {
      MOE_UNROLL
      for (int w = 0; w < Subset<N>::kWords; ++w) {
        for (unsigned bits = found.words[w]; bits; bits &= bits - 1) {
          slots++->id = first_id + Row::column(32 * w + __ffs(bits) - 1);
        }
      }
    }
  }
};

}  // namespace moe_gate
