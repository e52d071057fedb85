// The order of every selection: a stable descending sort by float32 keys, with NaN first.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

// The order of (key, id) as one 64-bit word, with all 32 bits of the key: larger is better. Zero is an empty place.
template <int IdBits>
struct alignas(8) Priority {
  static_assert(IdBits <= 30);
  static constexpr int kLastId = (1 << IdBits) - 1;
  unsigned low, high;

  static MOE_DEVICE Priority of(float key, int id, bool present) {
    int ordered = to_ordered(key);
    return {(unsigned(ordered) << 30) + (kLastId - id), present ? unsigned(ordered >> 2) + (1u << 29) : 0u};
  }

  // Comes before every key.
  static MOE_DEVICE Priority forced(int id, bool present) { return {unsigned(kLastId - id), present ? 1u << 30 : 0u}; }

  // -1 for an empty place.
  MOE_DEVICE int id() const { return high ? kLastId - int(low & kLastId) : -1; }

  MOE_DEVICE bool precedes(Priority other) const {
    return (uint64_t(high) << 32 | low) > (uint64_t(other.high) << 32 | other.low);
  }

  friend MOE_DEVICE Priority better(Priority a, Priority b) { return a.precedes(b) ? a : b; }
  friend MOE_DEVICE Priority worse(Priority a, Priority b) { return a.precedes(b) ? b : a; }

  // Adds 1 to `rank` if `other` comes first.
  MOE_DEVICE void count(Priority other, int& rank) const {
#if __CUDA_ARCH__ == 900
    // The word is also a positive double, which Hopper compares in one instruction on an otherwise idle pipe.
    asm("{ .reg .pred p; setp.gt.f64 p, %1, %2; @p add.s32 %0, %0, 1; }"
        : "+r"(rank)
        : "d"(__hiloint2double(other.high, other.low)), "d"(__hiloint2double(high, low)));
#else
    rank += other.precedes(*this);
#endif
  }
};

}  // namespace moe_gate
