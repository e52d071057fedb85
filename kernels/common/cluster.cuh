// Distributed shared memory: writing and synchronising across the CTAs of a cluster.
#pragma once

#include "common/barrier.cuh"

namespace moe_gate::cluster {

// The address of our shared variable's twin in CTA `rank`.
MOE_DEVICE uint32_t twin(void const* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

// Stores 8 bytes in CTA `rank` and counts them on its transaction barrier. No fence is needed on either side.
template <class T>
MOE_DEVICE void send(T value, T* slot, Barrier const* barrier, int rank) {
  static_assert(sizeof(T) == 8 && alignof(T) == 8);
  uint64_t bits;
  memcpy(&bits, &value, 8);
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
               :
               : "r"(twin(slot, rank)), "l"(bits), "r"(twin(barrier, rank))
               : "memory");
}

// Arrives on the twin of `barrier` in CTA `rank`.
MOE_DEVICE void arrive_on(Barrier const& barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin(&barrier, rank)) : "memory");
}

MOE_DEVICE void arrive() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// Also orders this thread's earlier accesses to other CTAs before the barrier's end.
MOE_DEVICE void arrive_releasing() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
}

MOE_DEVICE void wait() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

}  // namespace moe_gate::cluster
