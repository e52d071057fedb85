// Writing a wgmma accumulator to 16-bit rows anywhere in global memory. Each warp does its own 16, and waits for no
// other.
#pragma once

#include "common/barrier.cuh"
#include "common/dtype.cuh"

namespace moe_gate {

// A warp's shared memory: 16 rows of 64 columns. Chunk c of row r lies at c ^ r % 8, which keeps both sides free of
// bank conflicts.
struct StoreStaging {
  uint4 chunks[16][8];

  MOE_DEVICE uint4& at(int row, int chunk) { return chunks[row][chunk ^ row % 8]; }
};

struct RowTarget {
  uint16_t* start;  // on 16 bytes
  bool exists;
};

// Row r of the warp's 16 goes to target_of(r), as far as `columns`, a multiple of 8. Rows pass through `staging` 64
// columns at a time, so that eight lanes write one whole line of memory.
template <Dtype kDtype, int Values, class TargetOf>
MOE_DEVICE void store_tile(float const (&sums)[Values], int columns, StoreStaging& staging, TargetOf target_of) {
  int lane = threadIdx.x % 32;
  RowTarget targets[4];
  MOE_UNROLL
  for (int i = 0; i < 4; ++i) {
    targets[i] = target_of(4 * i + lane / 8);
    targets[i].start += lane % 8 * 8;
  }
  MOE_UNROLL
  for (int slab = 0; slab < Values / 32; ++slab) {
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      auto pair = [&](int j) {
        return encode_pair<kDtype>(sums[32 * slab + 8 * i + 2 * j], sums[32 * slab + 8 * i + 2 * j + 1]);
      };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"(shared_address(&staging.at(lane % 16, 2 * i + lane / 16))), "r"(pair(0)), "r"(pair(1)),
                     "r"(pair(2)), "r"(pair(3))
                   : "memory");
    }
    __syncwarp();
    uint4 lines[4];
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) lines[i] = staging.at(4 * i + lane / 8, lane % 8);
    __syncwarp();
    bool within_row = slab * 64 + lane % 8 * 8 < columns;
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (targets[i].exists && within_row) *reinterpret_cast<uint4*>(targets[i].start + slab * 64) = lines[i];
    }
  }
}

}  // namespace moe_gate
