// A row's running maximum and sum of exponentials. It knows nothing of routing or attention.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

// Call `update` for each block of columns, then `finish` once. Finished parts of one row can be merged.
// Columns of -inf count for nothing, even when the row has no others, and a NaN spreads to both fields.
struct OnlineSoftmax {
  float max = -INFINITY;
  float sum = 0.f;  // of exp(x - max): this lane's part before `finish`, the row's after it

  // Calls keep(i, exp(x[i] - max)), and returns the factor that rescales whatever was built on earlier terms.
  template <class Row, int N, class Keep>
  MOE_DEVICE float update(float const (&x)[N], Keep keep) {
    float block_max = x[0];
    MOE_UNROLL
    for (int i = 1; i < N; ++i) block_max = max_nan(block_max, x[i]);
    float rescale = raise_max(Row::max(block_max));
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      float value = term(x[i]);
      sum = __fadd_rn(sum, value);
      keep(i, value);
    }
    return rescale;
  }

  template <class Row, int N>
  MOE_DEVICE float update(float const (&x)[N]) {
    return update<Row>(x, [](int, float) {});
  }

  template <class Row>
  MOE_DEVICE void finish() { sum = Row::sum(sum); }

  MOE_DEVICE void merge(OnlineSoftmax const& other) {
    raise_max(other.max);
    sum = __fmaf_rn(other.sum, term(other.max), sum);
  }

  // Subtracting before scaling to base 2 keeps huge inputs from overflowing.
  MOE_DEVICE float term(float x) const { return fast_exp(x - (max == -INFINITY ? 0.f : max)); }
  MOE_DEVICE float probability(float x) const { return __fmul_rn(term(x), reciprocal(sum)); }
  MOE_DEVICE float log_sum_exp() const { return isinf(max) ? max : max + logf(sum); }

 private:
  MOE_DEVICE float raise_max(float candidate) {
    float before = max;
    max = max_nan(max, candidate);
    float rescale = term(before);
    sum = __fmul_rn(sum, rescale);
    return rescale;
  }
};

}  // namespace moe_gate
