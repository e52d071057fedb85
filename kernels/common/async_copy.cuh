// Copies to shared memory that each thread starts for itself, for rows that the TMA engine cannot gather.
#pragma once

#include "common/barrier.cuh"

namespace moe_gate {

// Starts a copy of 16 bytes, or of zeros unless they exist.
MOE_DEVICE void copy_pack(uint32_t target, void const* source, bool exists) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.s32 zeros, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(
          target),
      "l"(source), "r"(int(exists))
      : "memory");
}

// The same for 4 or 8 bytes.
template <class Word>
MOE_DEVICE void copy_word(Word* target, Word const* source, bool exists) {
  asm volatile("{ .reg .pred zeros; setp.eq.s32 zeros, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, zeros; }"
               :
               : "r"(shared_address(target)), "l"(source), "r"(int(exists)), "n"(sizeof(Word))
               : "memory");
}

// Counts as this thread's arrival once its copies have landed.
MOE_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

}  // namespace moe_gate
