// Arrival counters, with which the last of several CTAs learns that it is the last.
#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "common/launch.cuh"

namespace moe_gate {

// True in all threads of the last CTA to arrive, which then sees what the others stored before arriving.
// The counter starts at zero and returns to zero.
MOE_DEVICE bool arrives_last(unsigned* counter, unsigned arrivals) {
  __syncthreads();
  unsigned before = 0;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(arrivals - 1) : "memory");
  }
  return __syncthreads_or(threadIdx.x == 0 && before == arrivals - 1);
}

// Zeroed counters at no cost per launch. Launches that may overlap never share a set: each stream has its own,
// and so has each stream of each captured graph, since graphs captured on one stream can be replayed on two.
template <int Counters, int Sets>
struct CounterPool {
  unsigned sets[Sets][Counters];

  // `pool` is a __device__ variable. Once its sets run out, `spare` is zeroed and used instead.
  static cudaError_t borrow(CounterPool const& pool, Queue queue, unsigned* spare, unsigned*& counters) {
    unsigned long long owner = 0;
    cudaStreamCaptureStatus capture;
    MOE_TRY(cudaStreamGetCaptureInfo(queue.stream, &capture, &owner));
    bool capturing = capture != cudaStreamCaptureStatusNone;
    // A destroyed stream's handle can be reused while its work still runs; its id cannot.
    if (!capturing) MOE_TRY(cudaStreamGetId(queue.stream, &owner));

    static std::mutex mutex;
    static std::map<std::tuple<int, bool, unsigned long long, cudaStream_t>, unsigned*> lent;
    std::lock_guard lock(mutex);
    std::tuple key{queue.device, capturing, owner, queue.stream};
    if (auto found = lent.find(key); found != lent.end()) {
      counters = found->second;
    } else if (size_t next = lent.size(); next < Sets) {
      void* base;
      MOE_TRY(cudaGetSymbolAddress(&base, pool));
      counters = lent[key] = static_cast<unsigned*>(base) + next * Counters;
    } else {
      counters = spare;
      MOE_TRY(cudaMemsetAsync(spare, 0, Counters * sizeof(unsigned), queue.stream));
    }
    return cudaSuccess;
  }
};

}  // namespace moe_gate
