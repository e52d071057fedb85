// The softmax of the two rows that a thread holds of a block's scores.
#pragma once

#include "attention/mask.cuh"
#include "common/online_softmax.cuh"

namespace moe_gate::attention {

// The softmax of scale * x, at one multiply-add for each term. The scale is positive, so it keeps the maximum.
struct ScaledExponent {
  float scale_log2;
  MOE_DEVICE float term(float x, float max) const { return fast_exp2(__fmaf_rn(x, scale_log2, -offset(max))); }
  MOE_DEVICE float rescale(float old_max, float max) const { return fast_exp2(offset(old_max) - offset(max)); }
  MOE_DEVICE float scaled(float max) const { return offset(max) * (1 / kLog2E); }
  MOE_DEVICE float offset(float max) const { return __fmul_rn(max, scale_log2); }
};

// Replaces the scores with their terms. `rescale` gets the factors of whatever was built on earlier blocks.
template <int Values>
MOE_DEVICE void exponentiate(float (&scores)[Values], OnlineSoftmax (&softmax)[2], float (&rescale)[2],
                             ScaledExponent exponent) {
  using Row = AccumulatorRow<2 * Values>;
  float rows[2][Row::kValues];
  MOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    MOE_UNROLL
    for (int i = 0; i < Row::kValues; ++i) rows[half][i] = scores[value_in_accumulator(half, i)];
    rescale[half] = softmax[half].template observe<Row>(rows[half], exponent);
  }
  MOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    auto keep = [&](int i, float term) { scores[value_in_accumulator(half, i)] = term; };
    softmax[half].accumulate(rows[half], keep, exponent);
  }
}

}  // namespace moe_gate::attention
