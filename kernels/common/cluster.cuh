// Distributed shared memory: reading, writing and synchronising across the CTAs of a cluster.
#pragma once

#include "common/barrier.cuh"

namespace moe_gate::cluster {

// The address of our shared variable's twin in CTA `rank`.
MOE_DEVICE uint32_t twin(void const* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

MOE_DEVICE float4 load(uint32_t address) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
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

MOE_DEVICE void arrive() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

MOE_DEVICE void wait() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A barrier after which each CTA can read what the others wrote to their own shared memory.
MOE_DEVICE void publish_shared() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // A full release would also wait on the path to global memory.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  arrive();
  wait();
}

}  // namespace moe_gate::cluster
