// What a library shows to moe_gate/cuda/kernel.py, which generates an exported function around each launch function.
#pragma once

#include <cstddef>
#include <type_traits>

#include "common/driver.cuh"
#include "common/launch.cuh"

// Holds a field of a struct to its type and place in the Python twin.
#define MOE_FIELD(Struct, field, code, offset)                                                             \
  static_assert(offsetof(Struct, field) == offset && moe_gate::kTypeCode<decltype(Struct::field)> == code, \
                #Struct "::" #field " is not as Python packs it")

namespace moe_gate {

// As in Python's `struct` module.
template <class T>
constexpr char kTypeCode = std::is_pointer_v<T>         ? 'P'
                           : std::is_class_v<T>         ? 's'
                           : std::is_same_v<T, float>   ? 'f'
                           : std::is_same_v<T, int64_t> ? 'q'
                           : sizeof(T) == sizeof(int)   ? 'i'
                                                        : '?';

template <class Arguments>
struct Request {
  Queue queue;
  Arguments arguments;
};

// Launches in the thread's own context if that is on the device, so that a green context stays in force. Any other is
// put back afterwards. A thread that had none keeps the device's primary context, as after any call of the runtime.
template <class Launch, class Arguments, class... Schedule>
cudaError_t run(Launch launch, Request<Arguments> const& request, Schedule const&... schedule) {
  static auto const get_context = MOE_DRIVER(cuCtxGetCurrent);
  static auto const get_device = MOE_DRIVER(cuCtxGetDevice);
  static auto const set_context = MOE_DRIVER(cuCtxSetCurrent);
  if (!get_context || !get_device || !set_context) return cudaErrorInsufficientDriver;
  CUdevice device;
  if (get_device(&device) == CUDA_SUCCESS && device == request.queue.device) {
    return launch(request.queue, request.arguments, schedule...);
  }
  CUcontext before = nullptr;
  get_context(&before);
  MOE_TRY(cudaSetDevice(request.queue.device));
  cudaError_t status = launch(request.queue, request.arguments, schedule...);
  if (before) set_context(before);
  return status;
}

MOE_EXPORT char const* describe_status(int status) { return cudaGetErrorString(cudaError_t(status)); }

}  // namespace moe_gate
