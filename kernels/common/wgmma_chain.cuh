// The two wgmma forms of chained GEMMs, in which one product stays in registers as the next one's left operand.
#pragma once

#include "common/tma.cuh"
#include "common/wgmma.cuh"

namespace moe_gate {

// Moves a descriptor on. Its address field never carries, so the upper word stays a constant.
MOE_DEVICE uint64_t advanced(uint64_t descriptor, int bytes) {
  return descriptor & 0xffffffff00000000 | uint32_t(descriptor) + uint32_t(bytes / 16);
}

// Starts sums[64, 2 * Values] = a b^T. Each operand is `Slabs` tiles of [rows, kTileDepth], `*_slab` bytes apart.
template <Dtype kOperands, int Slabs, int Values>
MOE_DEVICE void start_product(uint64_t a, int a_slab, uint64_t b, int b_slab, float (&sums)[Values]) {
  pin(sums);
  wgmma_fence();
  MOE_UNROLL
  for (int k = 0; k < 4 * Slabs; ++k) {
    Wgmma<kOperands, 2 * Values>::issue(advanced(a, k / 4 * a_slab + k % 4 * 32),
                                        advanced(b, k / 4 * b_slab + k % 4 * 32), sums, k > 0);
  }
  wgmma_commit();
}

// Starts sums[64, 2 * Values] += a[64, 4 * Pairs] b, where `a` is an accumulator encoded pair by pair.
// The sum runs down the rows of b's tiles, so the descriptor also holds the distance from one tile to the next.
template <Dtype kOperands, int Pairs, int Values>
MOE_DEVICE void start_chained_product(uint32_t (&a)[Pairs], uint64_t b, int b_slab, float (&sums)[Values]) {
  b |= uint64_t(b_slab / 16) << 16;
  pin(a);
  pin(sums);
  wgmma_fence();
  MOE_UNROLL
  for (int k = 0; k < Pairs / 4; ++k) {
    constexpr int kFirst = least(Values, 64);  // Sums of more than 128 columns take two instructions.
    uint64_t rows = advanced(b, 16 * k * kTileRowBytes);
    Wgmma<kOperands, 2 * kFirst, true>::issue(a + 4 * k, rows, reinterpret_cast<float (&)[kFirst]>(sums[0]));
    if constexpr (Values > kFirst) {
      auto& rest = reinterpret_cast<float (&)[Values - kFirst]>(sums[kFirst]);
      Wgmma<kOperands, 2 * (Values - kFirst), true>::issue(a + 4 * k, advanced(rows, 2 * b_slab), rest);
    }
  }
  wgmma_commit();
}

}  // namespace moe_gate
