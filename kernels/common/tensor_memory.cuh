// Loads from Blackwell's tensor memory. A whole warp passes one address: its first lane << 16 | the first column.
//
// An address does not tell the compiler that the memory behind it changes, so without `volatile` it merges loads.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

#define MOE_2(i) "=f"(x[i]), "=f"(x[i + 1])
#define MOE_4(i) MOE_2(i), MOE_2(i + 2)
#define MOE_8(i) MOE_4(i), MOE_4(i + 4)
#define MOE_WITH_MAX(count) "tcgen05.ld.red.sync.aligned.32x32b.x" #count ".max.NaN.f32 "

struct TensorMemory {
  // Whether there is `load_with_max`. SM103 has the instruction, and SM100 does not.
#ifdef __CUDA_ARCH_FEAT_SM103_ALL
  static constexpr bool kHasMax = true;
#else
  static constexpr bool kHasMax = false;
#endif

  // Comes between the wait for an accumulator and its loads.
  static MOE_DEVICE void begin() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

  // 8 columns of 32 rows, a row to each thread.
  static MOE_DEVICE void load_rows(uint32_t address, float* x) {
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : MOE_8(0)
                 : "r"(address));
  }

  // 16 columns of 16 rows, laid out as a wgmma's accumulator.
  static MOE_DEVICE void load_fragment(uint32_t address, float* x) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : MOE_8(0)
                 : "r"(address));
  }

  // `Columns` of 32 rows, a row to each thread, and each row's maximum. NaN wins it, as in `max_nan`.
  template <int Columns>
  static MOE_DEVICE void load_with_max(uint32_t address, float* x, float& max) {
    static_assert(Columns == 2 || Columns == 4 || Columns == 8);
    if constexpr (Columns == 2)
      asm volatile(MOE_WITH_MAX(2) "{%0, %1}, %2, [%3];" : MOE_2(0), "=f"(max) : "r"(address));
    if constexpr (Columns == 4)
      asm volatile(MOE_WITH_MAX(4) "{%0, %1, %2, %3}, %4, [%5];" : MOE_4(0), "=f"(max) : "r"(address));
    if constexpr (Columns == 8)
      asm volatile(MOE_WITH_MAX(8) "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, [%9];" : MOE_8(0), "=f"(max) : "r"(address));
  }

  // Waits for this thread's loads. It may then hand the accumulator back.
  static MOE_DEVICE void end() {
    asm volatile("tcgen05.wait::ld.sync.aligned;\ntcgen05.fence::before_thread_sync;" ::: "memory");
  }

  // After `end`, keeps the compiler from reading these registers before it.
  template <int N>
  static MOE_DEVICE void arrived(float (&x)[N]) {
    MOE_UNROLL
    for (float& value : x) asm volatile("" : "+f"(value));
  }
};

#undef MOE_2
#undef MOE_4
#undef MOE_8
#undef MOE_WITH_MAX

}  // namespace moe_gate
