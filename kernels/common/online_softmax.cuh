// A row's running maximum and sum of exponentials. It knows nothing of routing or attention.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

// How a softmax takes its exponentials. This one subtracts before it scales to base 2, so that huge inputs cannot
// overflow. Another may fold a temperature and the subtraction into one multiply-add.
struct NaturalExponent {
  MOE_DEVICE float term(float x, float max) const { return fast_exp(x - max); }
  MOE_DEVICE float rescale(float old_max, float max) const { return term(old_max, max); }
  MOE_DEVICE float scaled(float max) const { return max; }
};

// Call `update` for each block of columns, then `finish` once. Finished parts of one row can be merged.
// Columns of -inf count for nothing, even when the row has no others, and a NaN spreads to both fields.
struct OnlineSoftmax {
  float max = -INFINITY;
  float sum = 0.f;  // of exp(x - max): this lane's part before `finish`, the row's after it

  // Calls keep(i, exp(x[i] - max)), and returns the factor that rescales whatever was built on earlier terms.
  template <class Row, int N, class Keep, class Exponent = NaturalExponent>
  MOE_DEVICE float update(float const (&x)[N], Keep keep, Exponent exponent = {}) {
    float rescale = observe<Row>(x, exponent);
    accumulate(x, keep, exponent);
    return rescale;
  }

  // The same, given the block's maximum over all of the row's lanes, NaN if any value is. It must be that of `x` as it
  // stands: one taken before a mask or a bias could make every term underflow, or some overflow.
  template <int N, class Keep, class Exponent = NaturalExponent>
  MOE_DEVICE float update_with_max(float const (&x)[N], float block_max, Keep keep, Exponent exponent = {}) {
    float rescale = raise_max(block_max, exponent);
    accumulate(x, keep, exponent);
    return rescale;
  }

  // The two halves of `update`, for a caller with other work to put between them.
  template <class Row, int N, class Exponent = NaturalExponent>
  MOE_DEVICE float observe(float const (&x)[N], Exponent exponent = {}) {
    float block_max = x[0];
    MOE_UNROLL
    for (int i = 1; i < N; ++i) block_max = max_nan(block_max, x[i]);
    return raise_max(Row::max(block_max), exponent);
  }

  template <int N, class Keep, class Exponent = NaturalExponent>
  MOE_DEVICE void accumulate(float const (&x)[N], Keep keep, Exponent exponent = {}) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      float value = exponent.term(x[i], finite_max());
      sum = __fadd_rn(sum, value);
      keep(i, value);
    }
  }

  template <class Row>
  MOE_DEVICE void finish() {
    sum = Row::sum(sum);
  }

  MOE_DEVICE void merge(OnlineSoftmax const& other) {
    raise_max(other.max, NaturalExponent{});
    sum = __fmaf_rn(other.sum, fast_exp(other.max - finite_max()), sum);
  }

  MOE_DEVICE float probability(float x) const { return __fmul_rn(fast_exp(x - finite_max()), reciprocal(sum)); }

  template <class Exponent = NaturalExponent>
  MOE_DEVICE float log_sum_exp(Exponent exponent = {}) const {
    return isinf(max) ? max : exponent.scaled(max) + logf(sum);
  }

  // What the terms were taken against.
  MOE_DEVICE float finite_max() const { return max == -INFINITY ? 0.f : max; }

 private:
  template <class Exponent>
  MOE_DEVICE float raise_max(float candidate, Exponent exponent) {
    float old_max = max;
    max = max_nan(max, candidate);
    float rescale = exponent.rescale(old_max, finite_max());
    sum = __fmul_rn(sum, rescale);
    return rescale;
  }
};

}  // namespace moe_gate
