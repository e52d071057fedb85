// Loading from tensor memory together with each row's maximum. SM103 has the instruction, and SM100 does not.
#pragma once

#include "common/online_softmax.cuh"

namespace moe_gate {

// 32 columns of 32 rows, a row to each thread of a warp.
//
// The maximum is that of the values as they lay in tensor memory, and of no use once a mask or a bias has changed them.
// So they are read-only here: such a caller copies them, and calls `OnlineSoftmax::update`.
class TileWithMax {
 public:
  static constexpr int kColumns = 32;
  using Values = float[kColumns];

  // The whole warp passes one address: its first lane of tensor memory << 16 | the first column. NaN wins the maximum,
  // as in `max_nan`.
  //
  // An address does not tell the compiler that the memory behind it changes, so without `volatile` it merges loads.
  // The wait is in the same statement, so that nothing can read the registers before it.
  explicit MOE_DEVICE TileWithMax(uint32_t address) {
#define MOE_FOUR(i) "=f"(values_[i]), "=f"(values_[i + 1]), "=f"(values_[i + 2]), "=f"(values_[i + 3])
    asm volatile(
        "tcgen05.ld.red.sync.aligned.32x32b.x32.max.NaN.f32 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, [%33];\n"
        "tcgen05.wait::ld.sync.aligned;"
        : MOE_FOUR(0), MOE_FOUR(4), MOE_FOUR(8), MOE_FOUR(12), MOE_FOUR(16), MOE_FOUR(20), MOE_FOUR(24), MOE_FOUR(28),
          "=f"(max_)
        : "r"(address));
#undef MOE_FOUR
  }

  MOE_DEVICE Values const& values() const { return values_; }
  MOE_DEVICE float max() const { return max_; }

  // `OnlineSoftmax::update`, without its pass for the maximum.
  template <class Keep, class Exponent = NaturalExponent>
  MOE_DEVICE float add_to(OnlineSoftmax& softmax, Keep keep, Exponent exponent = {}) const {
    return softmax.update_with_max(values_, max_, keep, exponent);
  }

 private:
  Values values_;
  float max_;
};

}  // namespace moe_gate
