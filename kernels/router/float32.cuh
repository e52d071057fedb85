// A float32 weight on the tensor cores, beside 16-bit tokens.
//
// Its 24 bits are cut into three bfloat16 terms, which sum to it exactly. That fails in two cases: bits below 2^-133
// fit no bfloat16, and an infinite token or weight meets a zero or an undefined term. Either leaves a NaN in the
// logit, and `recompute_nans` then does that one dot product again in plain float32.
#pragma once

#include "common/row.cuh"
#include "router/arguments.cuh"

namespace moe_gate {

constexpr int kTerms = 3;

// Two neighbouring weights of one expert, as a word of two bfloat16 for each term, the largest term first.
struct TermPairs {
  uint32_t words[kTerms];
  bool exact;

  MOE_DEVICE TermPairs(float first, float second) {
    auto without_top = [](float x) { return __fsub_rn(x, __uint_as_float(__float_as_uint(x) & 0xffff0000u)); };
    MOE_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      if (term > 0) first = without_top(first), second = without_top(second);
      words[term] = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
    }
    exact = ((__float_as_uint(first) | __float_as_uint(second)) & 0xffff) == 0;
  }

  // The word of a term, or a NaN that marks the expert's logit if bits were lost.
  MOE_DEVICE uint32_t marked(int term) const { return term < kTerms - 1 || exact ? words[term] : 0x7fff7fffu; }
};

namespace detail {

// By a whole warp, in one order. Without an expert it sums the token's magnitudes, which is NaN only if an element is.
template <class Operands>
MOE_DEVICE float plain_logit(Operands const& args, int64_t token, int expert) {
  float const* weight = static_cast<float const*>(args.weight) + expert * args.weight_stride;
  auto const* x = static_cast<uint16_t const*>(args.x) + token * args.x_stride;
  float sum = 0.f;
#pragma unroll 4
  for (int k = threadIdx.x % 32; k < args.hidden; k += 32) {
    float value =
        args.x_dtype == Dtype::kBFloat16 ? Codec<Dtype::kBFloat16>::decode(x[k]) : Codec<Dtype::kFloat16>::decode(x[k]);
    sum = __fmaf_rn(value, expert < 0 ? copysignf(1.f, value) : weight[k], sum);
  }
  return StridedRow<32, 32>::sum(sum);
}

}  // namespace detail

// By a whole warp. Value i of a thread is the product of its `token` and expert_of(i), unless that is negative.
// `args` has the fields of `Arguments` that describe x and the weight.
template <class Operands, int N, class ExpertOf>
MOE_DEVICE void recompute_nans(Operands const& args, float (&z)[N], int64_t token, bool wanted, ExpertOf expert_of) {
  static_assert(N <= 64);
  float totals[4] = {};
  MOE_UNROLL
  for (int i = 0; i < N; ++i) totals[i % 4] += expert_of(i) < 0 ? 0.f : z[i];
  if (!__any_sync(kWholeWarp, wanted && isnan(totals[0] + totals[1] + (totals[2] + totals[3])))) return;

  uint64_t left = 0;
  MOE_UNROLL
  for (int i = 0; i < N; ++i) left |= uint64_t(wanted && expert_of(i) >= 0 && isnan(z[i])) << i;
  int64_t known_token = -1;
  while (unsigned lanes = __ballot_sync(kWholeWarp, left != 0)) {
    int lane = __ffs(lanes) - 1, first = __ffsll(left) - 1;
    int64_t its_token = __shfl_sync(kWholeWarp, token, lane);
    // A token that holds a NaN, as padding may, is recognised in one pass, and all of its logits stay NaN.
    bool is_new = its_token != known_token;
    int expert = is_new ? -1 : __shfl_sync(kWholeWarp, expert_of(most(first, 0)), lane);
    float logit = detail::plain_logit(args, its_token, expert);
    known_token = its_token;
    if (is_new) {
      if (isnan(logit) && token == its_token) left = 0;
    } else if (threadIdx.x % 32 == lane) {
      MOE_UNROLL
      for (int i = 0; i < N; ++i) z[i] = i == first ? logit : z[i];
      left &= left - 1;
    }
  }
}

}  // namespace moe_gate
