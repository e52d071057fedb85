// Launching kernels, as programmatic dependents where the architecture has them.
#pragma once

#include <atomic>

#include "common/math.cuh"

#define MOE_EXPORT extern "C" __attribute__((visibility("default")))

#define MOE_TRY(call)                               \
  do {                                              \
    if (cudaError_t status = (call)) return status; \
  } while (false)

namespace moe_gate {

// Taken from the build and not from the card: code built for sm_80 has no wait in it.
constexpr bool kDependentLaunch = __CUDA_ARCH_LIST__ >= 900;

// Our kernels may start while the previous one still runs. Before this they write no global memory, and read none
// that it may write. It also lets the next kernel start, which thus finds all but this one finished.
MOE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The launch function has launched nothing, and must be called again with a zeroed workspace.
constexpr cudaError_t kPoolExhausted = cudaErrorNotReady;

struct Queue {
  cudaStream_t stream;
  int device;
};

struct Geometry {
  dim3 ctas;
  int threads;
  int shared_bytes = 0;
  dim3 cluster = {1, 1, 1};
};

// What an SM sets aside as shared memory for a kernel. By default that is the least of a few sizes that holds the
// kernel's own CTAs, which may leave no room for the next kernel's to start beside them.
enum class Carveout { kDefault = cudaSharedmemCarveoutDefault, kLargest = cudaSharedmemCarveoutMaxShared };

// Lifts a kernel's limits on shared memory and cluster size, once per device.
template <auto Kernel, Carveout kCarveout = Carveout::kDefault>
cudaError_t prepare(int device) {
  static std::atomic<uint64_t> prepared{0};
  uint64_t bit = device < 64 ? uint64_t(1) << device : 0;
  if (prepared.load(std::memory_order_acquire) & bit) return cudaSuccess;
  int limit;
  cudaFuncAttributes attributes;
  MOE_TRY(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  MOE_TRY(cudaFuncGetAttributes(&attributes, Kernel));
  limit -= int(attributes.sharedSizeBytes);
  MOE_TRY(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  MOE_TRY(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout, int(kCarveout)));
  if (kDependentLaunch) MOE_TRY(cudaFuncSetAttribute(Kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  prepared.fetch_or(bit, std::memory_order_release);
  return cudaSuccess;
}

class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(Geometry const& geometry, cudaStream_t stream)
      : cudaLaunchConfig_t{geometry.ctas, dim3(geometry.threads), size_t(geometry.shared_bytes), stream, list_, 0} {
    if (kDependentLaunch)
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    auto [x, y, z] = geometry.cluster;
    if (x * y * z > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {x, y, z};
  }
  LaunchConfig(LaunchConfig const&) = delete;

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    list_[numAttrs].id = id;
    return list_[numAttrs++].val;
  }

  cudaLaunchAttribute list_[2];
};

template <auto Kernel, Carveout kCarveout = Carveout::kDefault, class Params>
cudaError_t launch(Geometry const& geometry, Queue queue, Params const& params) {
  MOE_TRY((prepare<Kernel, kCarveout>(queue.device)));
  LaunchConfig config(geometry, queue.stream);
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernelExC(&config, reinterpret_cast<void const*>(Kernel), arguments);
}

}  // namespace moe_gate
