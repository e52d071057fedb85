// The copies to shared memory that the producers of every format start.
#pragma once

#include "common/async_copy.cuh"
#include "experts/problem.cuh"

namespace moe_gate::experts {

constexpr int kPassBytes = 8 * kTileRowBytes;  // the lines after which the swizzle repeats

// `copy_pack`, or nothing unless `wanted`, with no branch. L2 fetches no more than is asked for.
MOE_DEVICE void copy_pack_if(bool wanted, uint32_t target, void const* source, bool exists) {
  asm volatile(
      "{ .reg .pred zeros, p; setp.eq.s32 zeros, %2, 0; setp.ne.s32 p, %3, 0; "
      "@p cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(target),
      "l"(source), "r"(int(exists)), "r"(int(wanted))
      : "memory");
}

// Starts a copy of the first `bytes` of 16, with zeros for the rest.
MOE_DEVICE void copy_bytes(uint32_t target, void const* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

// Starts a copy of 4 or 8 bytes.
template <class Word>
MOE_DEVICE void copy_word(Word* target, Word const* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(target)), "l"(source), "n"(sizeof(Word))
               : "memory");
}

// Keeps the barrier's phase from ending before this thread's copies have landed. It is no arrival.
MOE_DEVICE void hold_for_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Copies boxes of the weights by TMA.
class WeightCopier {
 public:
  MOE_DEVICE explicit WeightCopier(Params const& params) : WeightCopier(params, params.weights) {}
  MOE_DEVICE WeightCopier(Params const& params, CUtensorMap const& map) : map_(map) {
    if (params.tiling.streaming) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy_));
  }

  // If paired, to the same place in both CTAs.
  template <bool kPaired>
  MOE_DEVICE void start(uint32_t target, int3 corner, Barrier& full) const {
#define MOE_COPY_BOX(multicast, mask)                                                                                 \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast                \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], " mask "%7;" ::"r"(target),                           \
               "l"(&map_), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(&full)), "h"(uint16_t(3)), \
               "l"(policy_)                                                                                           \
               : "memory")
    if constexpr (kPaired) MOE_COPY_BOX(".multicast::cluster", "%6, ");
    else MOE_COPY_BOX("", "");
#undef MOE_COPY_BOX
  }

 private:
  CUtensorMap const& map_;
  uint64_t policy_;
};

}  // namespace moe_gate::experts
