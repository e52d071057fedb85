// Tiles of a strided 16-bit tensor of four dimensions, in the shared-memory layout of common/tma.cuh.
#pragma once

#include "common/tma.cuh"

namespace moe_gate {

// Dimensions run from the innermost, whose stride is 1. The others' strides are in elements, and multiples of 8.
struct Tensor4d {
  void const* data;
  int shape[4];
  int64_t strides[3];
};

// A tile is [outer, inner, kTileDepth] of dimensions 2, 1 and 0. Whatever lies outside the tensor reads as zero.
inline cudaError_t encode_tiles(CUtensorMap& map, Tensor4d const& tensor, int outer, int inner) {
  static auto const encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  cuuint64_t shape[4], strides[3];
  for (int i = 0; i < 4; ++i) shape[i] = tensor.shape[i];
  for (int i = 0; i < 3; ++i) strides[i] = tensor.strides[i] * 2;
  cuuint32_t tile[] = {kTileDepth, cuuint32_t(inner), cuuint32_t(outer), 1}, steps[] = {1, 1, 1, 1};
  CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(tensor.data), shape, strides,
                           tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// Starts a copy whose bytes are counted on `barrier`.
MOE_DEVICE void load_tile(void* tile, CUtensorMap const& map, int4 corner, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(shared_address(tile)), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
        "r"(shared_address(&barrier))
      : "memory");
}

}  // namespace moe_gate
