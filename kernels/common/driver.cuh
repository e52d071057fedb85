// Functions of the CUDA driver, found through the runtime, so that a library links and builds without the driver's.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

// Null if the driver lacks it.
#define MOE_DRIVER(name) reinterpret_cast<decltype(&name)>(moe_gate::driver_function(#name))

namespace moe_gate {

inline void* driver_function(char const* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return function;
}

}  // namespace moe_gate
