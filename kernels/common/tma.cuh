// Tiles of a row-major 16-bit matrix, copied by the TMA engine into the layout that wgmma reads.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "common/barrier.cuh"
#include "common/launch.cuh"

namespace moe_gate {

// A tile's row is one 128-byte swizzle span.
constexpr int kTileDepth = 64, kTileRowBytes = 128;

struct Matrix {
  void const* data;
  int rows, columns;
  int64_t stride;  // in elements, and a multiple of 8
};

// Tiles are [tile_rows, kTileDepth]. Whatever lies outside the matrix reads as zero.
inline cudaError_t encode_tiles(CUtensorMap& map, Matrix matrix, int tile_rows) {
  static auto const encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  cuuint64_t shape[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)}, stride[] = {cuuint64_t(matrix.stride) * 2};
  cuuint32_t tile[] = {kTileDepth, cuuint32_t(tile_rows)}, steps[] = {1, 1};
  CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix.data), shape, stride, tile,
                           steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// Starts a copy whose bytes are counted on `barrier`.
MOE_DEVICE void load_tile(void* tile, CUtensorMap const& map, int row, int column, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(shared_address(tile)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
               : "memory");
}

// Pulls a tile into L2.
MOE_DEVICE void prefetch_tile(CUtensorMap const& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

MOE_DEVICE void prefetch_map(CUtensorMap const& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// The wgmma descriptor of a tile that starts on a 1024-byte boundary. Adding 2 steps 16 elements along its rows.
MOE_DEVICE uint64_t tile_descriptor(void const* tile) {
  constexpr uint64_t swizzle_128 = uint64_t(1) << 62, eight_rows = uint64_t(8 * kTileRowBytes / 16) << 32;
  return swizzle_128 | eight_rows | (shared_address(tile) / 16 & 0x3fff);
}

}  // namespace moe_gate
