// The score functions. Each gives
//   scaled(z, max)   s(z) times a factor that depends on `max` alone, the largest logit among those to be summed.
//                    The factor keeps the sum from underflowing. Softmax aside, it is 1 when `max` is 0.
//   log_slope(z)     d log s / dz, leaving out softmax's denominator.
//
// Roundings are spelled out, so that a score has the same bits wherever it is inlined.
#pragma once

#include "common/online_softmax.cuh"

namespace moe_gate {

struct Softmax {
  static constexpr bool kNeedsRow = true;
  static MOE_DEVICE float scaled(float z, float max) { return fast_exp(z - max); }
  static MOE_DEVICE float log_slope(float) { return 1.f; }
};

struct Sigmoid {
  static constexpr bool kNeedsRow = false;
  static MOE_DEVICE float scaled(float z, float max) {
    float shift = fminf(max, 0.f);
    return reciprocal(__fadd_rn(shift == 0.f ? 1.f : fast_exp(shift), fast_exp(-(z - shift))));
  }
  static MOE_DEVICE float log_slope(float z) { return scaled(-z, 0.f); }
};

struct SqrtSoftplus {
  static constexpr bool kNeedsRow = false;
  static MOE_DEVICE float scaled(float z, float max) {
    float root;  // `sqrtf` would branch for each logit, to round its last bit
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(rest(z)));
    return __fmul_rn(fast_exp(0.5f * (fminf(z, 0.f) - fminf(max, 0.f))), root);
  }
  static MOE_DEVICE float log_slope(float z) { return 0.5f * reciprocal(rest(z) * (1.f + fast_exp(-fabsf(z)))); }

 private:
  // softplus(z) / exp(min(z, 0)). With u = exp(-|z|) and v = u / (2 + u), log(1 + u) is 2 atanh(v), and v <= 1/3.
  static MOE_DEVICE float rest(float z) {
    float u = fast_exp(-fabsf(z)), r = reciprocal(__fadd_rn(2.f, u)), v = __fmul_rn(u, r), series = 0.f;
    MOE_UNROLL
    for (int n = 13; n > 0; n -= 2) series = __fmaf_rn(series, __fmul_rn(v, v), 2.f / n);
    float log_over_u = __fmul_rn(series, r);
    return z > 0.f ? __fmaf_rn(log_over_u, u, z) : log_over_u;
  }
};

// s(z) itself. `row` is read only if Score::kNeedsRow.
template <class Score>
MOE_DEVICE float score(float z, OnlineSoftmax const& row) {
  if constexpr (Score::kNeedsRow) return row.probability(z);
  else return Score::scaled(z, 0.f);
}

// The largest of the K chosen experts' logits, which are laid out as `Slots`.
template <class Slots, int K>
MOE_DEVICE float largest(float const (&z)[Slots::kValues]) {
  float max = -INFINITY;
  MOE_UNROLL
  for (int j = 0; j < Slots::kValues; ++j) max = Slots::within(j, 0, K) ? max_nan(max, z[j]) : max;
  return Slots::max(max);
}

// Turns those logits into their weights before `scale`. `max` is the largest.
template <class Score, class Slots, int K>
MOE_DEVICE void weigh(float const (&z)[Slots::kValues], float max, float (&weights)[Slots::kValues], bool renormalize,
                      OnlineSoftmax const& row) {
  if (isnan(row.max)) max = row.max;

  // Both cases in one stream, since a branch costs a lone warp more than the sum does.
  float shift = renormalize ? max : Score::kNeedsRow ? row.finite_max() : 0.f, sum = 0.f;
  MOE_UNROLL
  for (int j = 0; j < Slots::kValues; ++j) {
    weights[j] = Slots::within(j, 0, K) ? Score::scaled(z[j], shift) : 0.f;
    sum = __fadd_rn(sum, weights[j]);
  }
  sum = Slots::sum(sum);
  float factor = reciprocal(renormalize ? sum : Score::kNeedsRow ? row.sum : 1.f);
  // One NaN logit reaches all of the token's weights.
  MOE_UNROLL
  for (int j = 0; j < Slots::kValues; ++j) weights[j] = isnan(max) ? max : __fmul_rn(weights[j], factor);
}

}  // namespace moe_gate
