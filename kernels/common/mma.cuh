// The warp-wide matrix instruction that every card from sm_80 on has.
#pragma once

#include "common/dtype.cuh"

namespace moe_gate {

// sum[16, 8] += a[16, 16] b[16, 8]. Lane 4g + t holds, with two elements to a word:
//   a     rows g, g + 8, g, g + 8; the first two words meet b.x, and the others b.y
//   b     column g
//   sum   columns 2t and 2t + 1 of row g, then of row g + 8
template <Dtype kOperands>
MOE_DEVICE void mma(float4& sum, uint4 a, uint2 b) {
  static_assert(kIsHalf<kOperands>);
#define MOE_MMA(types)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kOperands == Dtype::kBFloat16) MOE_MMA("bf16.bf16");
  else MOE_MMA("f16.f16");
#undef MOE_MMA
}

// Four matrices of 8 lines of 16 bytes, in the layout of those words. Lane l gives the shared address of line l % 8 of
// matrix l / 8. If kTransposed, a word is two lines of one column.
template <bool kTransposed = false>
MOE_DEVICE uint4 load_matrices(uint32_t line) {
  uint4 words;
#define MOE_LOAD_MATRICES(order)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)                \
               : "r"(line)                                                                 \
               : "memory")
  if constexpr (kTransposed) MOE_LOAD_MATRICES(".trans");
  else MOE_LOAD_MATRICES("");
#undef MOE_LOAD_MATRICES
  return words;
}

}  // namespace moe_gate
