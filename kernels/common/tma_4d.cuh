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

// A tile is [outer, inner, kTileDepth] of dimensions 2, 1 and 0.
inline cudaError_t encode_tiles(CUtensorMap& map, Tensor4d const& tensor, int outer, int inner) {
  cuuint64_t shape[4], strides[3];
  for (int i = 0; i < 4; ++i) shape[i] = tensor.shape[i];
  for (int i = 0; i < 3; ++i) strides[i] = tensor.strides[i] * 2;
  cuuint32_t tile[] = {kTileDepth, cuuint32_t(inner), cuuint32_t(outer), 1};
  return encode_map(map, tensor.data, shape, strides, tile, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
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
