// The exact top K of a row that lies in registers: the first K of a stable descending sort, NaN first.
//
// Carrying ids through a sorting network costs some 26 instructions a value. This takes about 6:
//   1. bound    Each thread sorts the maxima of a few chunks of its values, without ids, and a butterfly merges the
//               lanes' lists. The K-th best maximum is a lower bound on the K-th best value, and a close one.
//   2. gather   The few values that reach the bound go, with their ids, to a short list in shared memory.
//   3. rank     Each counts how many of the others precede it.
// A large K would need long lists in step 1, so there the bound is found by bisection.
// Only when many values tie does the list overflow; a slower scan then finds exactly K.
#pragma once

#include "common/barrier.cuh"
#include "common/priority.cuh"
#include "common/row.cuh"
#include "common/sorted_keys.cuh"

namespace moe_gate {

// Adds to each rank how many of `others` come before its priority. Unlike `Priority::count`, it writes no predicates
// on Hopper: see `TopK::reaching`.
template <int IdBits, int Others, int Mine>
MOE_DEVICE void count_preceding(Priority<IdBits> const (&others)[Others], Priority<IdBits> const (&mine)[Mine],
                                int (&ranks)[Mine]) {
#if __CUDA_ARCH__ == 900
  auto as_double = [](Priority<IdBits> priority) { return __hiloint2double(priority.high, priority.low); };
  unsigned differences[Others * Mine];
  MOE_UNROLL
  for (int n = 0; n < Others * Mine; ++n)
    differences[n] = __double2hiint(as_double(mine[n % Mine]) - as_double(others[n / Mine]));
  MOE_UNROLL
  for (int n = 0; n < Others * Mine; ++n) ranks[n % Mine] += differences[n] >> 31;
#else
  MOE_UNROLL
  for (int n = 0; n < Others * Mine; ++n) mine[n % Mine].count(others[n / Mine], ranks[n % Mine]);
#endif
}

struct alignas(8) Entry {
  float logit;
  int id;
};

// A subset of a thread's N values. They are dealt out over the words, so that work on the words runs side by side.
template <int N>
struct Subset {
  static constexpr int kWords = N > 16 ? most(2, ceil_div(N, 32)) : 1;
  unsigned words[kWords] = {};

  static MOE_HOST_DEVICE constexpr unsigned bit(int i) { return 1u << (i / kWords); }

  template <class Predicate>
  static MOE_DEVICE Subset where(Predicate predicate) {
    Subset subset;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) subset.words[i % kWords] |= predicate(i) ? bit(i) : 0u;
    return subset;
  }

  MOE_DEVICE bool has(int i) const { return words[i % kWords] & bit(i); }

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

// Room for the K values and for those that only reach the bound, such that random rows almost never overflow.
// Four lanes cut a long row into such short chunks that ten more are enough.
constexpr int shortlist_room(int k, int lanes) {
  return round_up(k + most(6, lanes == 4 ? least(k, 10) : k), most(4, lanes));
}

// One row's list. The two spare entries stagger the rows of a warp across the banks.
template <int Room>
struct alignas(16) Shortlist {
  Entry entries[Room + 2];
};

// At most `Eligible` of the row's values can be chosen, and as few as 1 in `Sparsity` lanes may hold them.
template <class Row, int K, int Eligible = Row::kColumns, int Sparsity = 1>
struct TopK {
  static constexpr int N = Row::kValues, kRoom = shortlist_room(K, Row::kLanes), kWords = Subset<N>::kWords;
  using Values = float[N];
  using Priority = moe_gate::Priority<16>;

  // Steps 1 and 2: fills `list` with (logit, first_id + column) of a superset of the best K eligible keys, and
  // returns its length. A row whose result is `unwanted`, often all ties, lists each lane's first values instead.
  // `maxima` are those of a whole row's blocks of keys, if they are known already.
  template <int Blocks>
  static MOE_DEVICE int gather(Values const& keys, Values const& logits, Subset<N> const& eligible, bool unwanted,
                               int first_id, Entry* list, Keys<Blocks> const& maxima) {
    Subset<N> found = eligible;
    if constexpr (Eligible > kRoom) {
      static_assert(!Blocks || Blocks >= K);
      if constexpr (Blocks) found = reaching(keys, eligible, best_of<K>(maxima).at[K - 1]);
      else found = reaching(keys, eligible, lower_bound(keys, eligible, list));
      if (unwanted) found = Subset<N>::where([](int i) { return i < ceil_div(K, Row::kLanes); });
    }
    int length, slot = Row::template prefix_sum<N>(found.size(), length);
    if constexpr (Eligible > kRoom) {
      if (in_any_row(length > kRoom)) {
        found = scan(keys, found);
        slot = Row::template prefix_sum<N>(found.size(), length);
      }
    }
    append(logits, found, first_id, list + slot);
    __syncwarp();
    return length;
  }

  // Step 3: leaves the best K of the list's `length` <= Room entries, in order, at its head.
  template <int Room, class KeyOf>
  static MOE_DEVICE void rank(Entry* list, int length, KeyOf key_of) {
    constexpr int kMine = ceil_div(Room, Row::kLanes), kSure = round_up(K, 4);
    // The work grows with the square of the room, most of which a large K seldom needs.
    if constexpr (constexpr int kUsual = round_up(K + K / 4 + 1, most(4, Row::kLanes)); kLarge && kUsual < Room) {
      if (__builtin_expect(!in_any_row(length > kUsual), true)) return rank<kUsual>(list, length, key_of);
    }
    Entry mine[kMine];
    Priority priorities[kMine];
    int ranks[kMine] = {};
    take(list, length, key_of, mine, priorities);
    MOE_UNROLL
    for (int first = 0; first < Room; first += 4) {
      if (first > kSure && !in_any_row(first < length)) break;
      Priority others[4];
      memcpy(others, __builtin_assume_aligned(list + first, 16), sizeof(others));
      count_preceding(others, priorities, ranks);
    }
    place(mine, ranks, list);  // An empty slot is preceded by all `length` >= K entries.
  }

  // The same for `Lists` lists of K `entries`, each in order. An entry finds its place in the others by binary search.
  // It overwrites `entries`, of which `list` may be a part.
  template <int Lists, class KeyOf>
  static MOE_DEVICE void merge(Entry* entries, Entry* list, KeyOf key_of) {
    constexpr int kMine = ceil_div(Lists * K, Row::kLanes), kHalf = ceil_pow2(K + 1) / 2;
    Entry mine[kMine];
    Priority priorities[kMine];
    int ranks[kMine];
    take(entries, Lists * K, key_of, mine, priorities);
    MOE_UNROLL
    for (int j = 0; j < kMine; ++j) {
      unsigned slot = j * Row::kLanes + Row::lane();
      ranks[j] = slot < Lists * K ? slot % K : K;
      MOE_UNROLL
      for (int after = 1; after < Lists; ++after) {
        auto const* others = reinterpret_cast<Priority const*>(entries) + (slot / K + after) % Lists * K;
        int before = others[kHalf - 1].precedes(priorities[j]) ? K + 1 - kHalf : 0;  // kHalf - 1 remain either way
        MOE_UNROLL
        for (int step = kHalf / 2; step > 0; step /= 2)
          before += others[before + step - 1].precedes(priorities[j]) * step;
        ranks[j] += before;
      }
    }
    place(mine, ranks, list);
  }

 private:
  static constexpr bool kLarge = K > 12;

  static MOE_DEVICE bool in_any_row(bool condition) {
    return Row::kLanes == 32 ? condition : __any_sync(kWholeWarp, condition);
  }

  // Deals the entries out to the lanes, and leaves their priorities in their place.
  template <int Mine, class KeyOf>
  static MOE_DEVICE void take(Entry* list, int length, KeyOf key_of, Entry (&mine)[Mine],
                              Priority (&priorities)[Mine]) {
    MOE_UNROLL
    for (int j = 0; j < Mine; ++j) {
      int slot = j * Row::kLanes + Row::lane();
      bool present = (j + 1) * Row::kLanes <= K || slot < length;
      mine[j] = present ? list[slot] : Entry{0.f, 0};
      priorities[j] = Priority::of(key_of(mine[j]), mine[j].id, present);
      list[slot] = {__uint_as_float(priorities[j].low), int(priorities[j].high)};
    }
    __syncwarp();
  }

  template <int Mine>
  static MOE_DEVICE void place(Entry const (&mine)[Mine], int const (&ranks)[Mine], Entry* list) {
    __syncwarp();
    MOE_UNROLL
    for (int j = 0; j < Mine; ++j) {
      if (ranks[j] < K) list[ranks[j]] = mine[j];
    }
    __syncwarp();
  }

  // Some lanes seldom hold much more than their share of the best K. Cutting a list short only loosens the bound.
  struct Depth {
    static MOE_HOST_DEVICE constexpr int of(int lanes) {
      return least(K, ceil_div(3 * K * Sparsity * lanes, 2 * Row::kLanes) + 2);
    }
  };

  // With 3K chunks to a row, few of the best K share one. Chunks are strided, so that each meets every group.
  static MOE_DEVICE float lower_bound(Values const& keys, Subset<N> const& eligible, Entry* list) {
    constexpr bool kByLane = Row::kLanes == 32 && K <= 12 && K * Sparsity <= 16;
    constexpr int kChunks = least(N, kByLane ? 4 : ceil_pow2(ceil_div(3 * K * Sparsity, Row::kLanes)));
    constexpr bool kWholeLanes = Sparsity > 1;  // then all of a lane's values are eligible, or none
    Keys<kChunks> maxima;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      float& max = maxima.at[i % kChunks];
      bool counts = kWholeLanes || eligible.has(i);
      if (i < kChunks) max = counts ? keys[i] : -INFINITY;
      else max = counts ? max_nan(max, keys[i]) : max;
    }
    if constexpr (kLarge && !kWholeLanes && Row::kLanes >= 8) {
      return bisect(maxima);
    } else {
      auto best = best_of<kByLane ? 1 : Depth::of(1)>(maxima);
      MOE_UNROLL
      for (float& key : best.at) key = !kWholeLanes || eligible.has(0) ? key : -INFINITY;
      if constexpr (kByLane) return kth_of_warp(best.at[0], reinterpret_cast<float*>(list));
      else return merged_across<Row::kLanes, Depth>(best).at[K - 1];
    }
  }

  // A bound that K of the row's `maxima` reach, and at most two more unless they tie. It halves a range of ordered
  // integers, so it ends whatever the keys are. Random rows take some five steps.
  template <int Chunks>
  static MOE_DEVICE float bisect(Keys<Chunks> const& maxima) {
    constexpr int kEach = ceil_div(K, Row::kLanes);  // All lanes have so many keys that reach the first bound.
    int keys[Chunks], folded[kEach];
    MOE_UNROLL
    for (int i = 0; i < Chunks; ++i) {
      keys[i] = to_ordered(maxima.at[i]);
      folded[i % kEach] = i < kEach ? keys[i] : most(folded[i % kEach], keys[i]);
    }
    int low = INT_MAX, high = INT_MIN;
    MOE_UNROLL
    for (int key : folded) low = least(low, key), high = most(high, key);
    low = ~Row::max(~low), high = Row::max(high);
    do {
      int middle = low + (unsigned(high) - low + 1) / 2;  // `low` again, in a row that has finished
      // The warp's rows count in a byte each of one sum.
      static_assert(Row::kLanes * Chunks < 256);
      unsigned shift = 8 * Row::row_in_warp(), mine = 0;
      MOE_UNROLL
      for (int key : keys)
        asm("{ .reg .pred p; setp.ge.s32 p, %1, %2; @p add.u32 %0, %0, %3; }"
            : "+r"(mine)
            : "r"(key), "r"(middle), "r"(1u << shift));
      int count = __reduce_add_sync(kWholeWarp, mine);
      if (Row::kLanes < 32) count = count >> shift & 255;
      low = count >= K ? middle : low;
      high = count > K + 2 ? high : middle - 1;
    } while (in_any_row(low < high));
    return from_ordered(low);
  }

  // The K-th best of the lanes' keys, or with NaNs among them a lower one. Each lane counts the keys above its own.
  static MOE_DEVICE float kth_of_warp(float key, float* scratch) {
    scratch[Row::lane()] = key;
    __syncwarp();
    float others[32], above[4] = {};
    memcpy(others, __builtin_assume_aligned(scratch, 16), sizeof(others));
    __syncwarp();
    MOE_UNROLL
    for (int i = 0; i < 32; ++i) {
      float one;  // in floats, since the sum then has a pipe of its own
      asm("set.gt.f32.f32 %0, %1, %2;" : "=f"(one) : "f"(others[i]), "f"(key));
      above[i % 4] = i < 4 ? one : above[i % 4] + one;
    }
    bool is_among = above[0] + above[1] + (above[2] + above[3]) < K;
    return from_ordered(__reduce_min_sync(kWholeWarp, is_among ? to_ordered(key) : INT_MAX));
  }

  // The keys that are not below the bound, which a NaN on either side is not. It collects the signs of differences.
  // Comparisons would write predicates, and where registers are short the assembler waits 13 cycles for each in turn.
  static MOE_DEVICE Subset<N> reaching(Values const& keys, Subset<N> const& eligible, float bound) {
    float negated = __fsub_rn(0.f, bound);  // never -0, so that no sum is
    unsigned below[kWords] = {};
    MOE_UNROLL
    for (int i = N - 1; i >= 0; --i)
      below[i % kWords] = __funnelshift_l(__float_as_uint(__fadd_rn(keys[i], negated)), below[i % kWords], 1);
    Subset<N> found;
    MOE_UNROLL
    for (int w = 0; w < kWords; ++w) found.words[w] = eligible.words[w] & ~below[w];
    return found;
  }

  // Exactly the best K of `among`, one pass over the values for each.
  static MOE_DEVICE Subset<N> scan(Values const& keys, Subset<N> among) {
    Subset<N> found;
    MOE_NO_UNROLL
    for (int round = 0; round < K; ++round) {
      int best = INT_MIN, at = 0;
      [[maybe_unused]] float zero = floorf(round * (1.f / K));
      MOE_UNROLL
      for (int i = 0; i < N; ++i) {
        float key = keys[i];
        asm volatile("" : "+f"(key));  // hoisting the conversion out of the rounds would take N more registers
        // That does not bind the assembler, which would spill a whole row to do so. It cannot see that this adds 0.
        if constexpr (Row::kLanes == 1) key = __fadd_rn(key, zero);
        if (int ordered = to_ordered(key); among.has(i) & (ordered > best)) best = ordered, at = i;
      }
      int bid = best == Row::max(best) ? -Row::column(at) : INT_MIN;
      bool won = bid == Row::max(bid);
      MOE_UNROLL
      for (int w = 0; w < kWords; ++w) {
        unsigned bit = won && at % kWords == w ? Subset<N>::bit(at) : 0u;
        found.words[w] |= bit;
        among.words[w] &= ~bit;
      }
    }
    return found;
  }

  // If `bits` has any of `wanted`, stores a word in shared memory and returns the address `Step` bytes on. That is a
  // new register: to advance the old one, a thread would wait until the store had read it.
  template <int Step>
  static MOE_DEVICE uint32_t push(uint32_t bits, uint32_t wanted, uint32_t address, uint32_t word) {
    uint32_t next;
    asm volatile(
        "{ .reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.b32 p, t, 0; @p st.shared.b32 [%3], %4;\n"
        "selp.b32 t, %5, 0, p; add.s32 %0, %3, t; }"
        : "=r"(next)
        : "r"(bits), "r"(wanted), "r"(address), "r"(word), "n"(Step)
        : "memory");
    return next;
  }

  // The same with the logits of four values of a word, from `first` on. All four tests come before the first store.
  static MOE_DEVICE uint32_t push_four(uint32_t bits, int first, uint32_t address, Values const& logits) {
    auto bit = [&](int j) { return first + j * kWords < N ? Subset<N>::bit(first + j * kWords) : 0u; };
    auto logit = [&](int j) { return logits[least(first + j * kWords, N - 1)]; };
#define MOE_TEST(p, wanted) "and.b32 t, %1, " wanted "; setp.ne.b32 " p ", t, 0;\n"
#define MOE_PUSH(p, logit) "@" p " st.shared.f32 [%0], " logit "; selp.b32 t, 8, 0, " p "; add.s32 %0, %0, t;\n"
    asm volatile("{ .reg .pred a, b, c, d; .reg .b32 t;\n"                                        //
                 MOE_TEST("a", "%2") MOE_TEST("b", "%3") MOE_TEST("c", "%4") MOE_TEST("d", "%5")  //
                 MOE_PUSH("a", "%6") MOE_PUSH("b", "%7") MOE_PUSH("c", "%8") MOE_PUSH("d", "%9") "}"
                 : "+r"(address)
                 : "r"(bits), "r"(bit(0)), "r"(bit(1)), "r"(bit(2)), "r"(bit(3)), "f"(logit(0)), "f"(logit(1)),
                   "f"(logit(2)), "f"(logit(3))
                 : "memory");
#undef MOE_TEST
#undef MOE_PUSH
    return address;
  }

  // The same with a whole entry.
  static MOE_DEVICE uint32_t push(uint32_t bits, uint32_t wanted, uint32_t address, Entry entry) {
    uint32_t next;
    asm volatile(
        "{ .reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.b32 p, t, 0; @p st.shared.v2.b32 [%3], {%4, %5};\n"
        "selp.b32 t, 8, 0, p; add.s32 %0, %3, t; }"
        : "=r"(next)
        : "r"(bits), "r"(wanted), "r"(address), "r"(__float_as_uint(entry.logit)), "r"(entry.id)
        : "memory");
    return next;
  }

  static MOE_DEVICE void append(Values const& logits, Subset<N> found, int first_id, Entry* slots) {
    if constexpr (N <= 16) {
      uint32_t next = shared_address(slots);
      MOE_UNROLL
      for (int i = 0; i < N; ++i)
        next = push(found.words[0], Subset<N>::bit(i), next, {logits[i], first_id + Row::column(i)});
    } else {
      constexpr int kStep = sizeof(Entry);
      uint32_t next[kWords] = {shared_address(slots)};
      MOE_UNROLL
      for (int w = 1; w < kWords; ++w) next[w] = next[w - 1] + kStep * __popc(found.words[w - 1]);
      // Registers cannot be indexed, so the logits take a pass over all values.
      MOE_UNROLL
      for (int w = 0; w < kWords; ++w) {
        MOE_UNROLL
        for (int i = w; i < N; i += 4 * kWords) next[w] = push_four(found.words[w], i, next[w], logits);
        next[w] -= kStep - offsetof(Entry, id);
      }
      // The ids need only the set bits, and walk back over the same slots.
      for (unsigned left = 1; left;) {
        left = 0;
        MOE_UNROLL
        for (int w = 0; w < kWords; ++w) {
          unsigned top;
          asm("bfind.u32 %0, %1;" : "=r"(top) : "r"(found.words[w] | 1));
          next[w] = push<-kStep>(found.words[w], ~0u, next[w], first_id + Row::column(top * kWords + w));
          left |= found.words[w] &= ~(1u << top);
        }
      }
    }
  }
};

}  // namespace moe_gate
