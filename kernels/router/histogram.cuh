// Quantile balancing's histogram: for each expert, how far its scores lie below their tokens' cutoffs.
// moe_gate/reference/router/quantile.py defines it. The counts are integers, so the order of the additions plays no
// part.
#pragma once

#include "common/row.cuh"

namespace moe_gate {

constexpr int kBins = 1000;

// The bins span the finite selection biases, and 1 more on either side.
template <int Experts>
class Histogram {
 public:
  // A whole warp constructs it. `counts` is [Experts, kBins].
  MOE_DEVICE Histogram(int* counts, float const* selection_bias) : counts_(counts) {
    using Warp = StridedRow<32, 32>;
    float largest = -INFINITY, smallest = INFINITY;
    MOE_UNROLL
    for (int first = 0; first < Experts; first += 32) {
      float bias = selection_bias[least(first + Warp::lane(), Experts - 1)];
      if (isfinite(bias)) largest = fmaxf(largest, bias), smallest = fminf(smallest, bias);
    }
    low_ = -Warp::max(-smallest) - 1.f;
    bins_per_unit_ = kBins * reciprocal(Warp::max(largest) + 1.f - low_);
  }

  // A margin beyond the bins goes in the nearest.
  MOE_DEVICE void add_if(bool condition, int expert, float margin) const {
    unsigned bin = min(__float2uint_rd(__fmul_rn(margin - low_, bins_per_unit_)), kBins - 1u);
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p red.relaxed.gpu.global.add.s32 [%1], 1; }" ::"r"(int(condition)),
        "l"(counts_ + expert * kBins + bin));
  }

 private:
  int* counts_;
  float low_, bins_per_unit_;
};

}  // namespace moe_gate
