// The terms of float32.cuh in global memory, for GEMMs that cannot make them as they go: CUTLASS's and cuBLAS's.
#pragma once

#include "router/float32.cuh"

namespace moe_gate {

struct TermsArguments {
  float const* matrix;  // [rows, columns]
  int64_t stride;
  void* terms;  // [rows, kTerms, pitch] of bfloat16, and zero past `columns`
  int rows, columns;
  int pitch;   // a multiple of 8
  int marked;  // with NaN, where bits were lost; else those are dropped, and what is not finite has one term
};

constexpr int kTermsThreads = 256;

// A thread takes four columns.
__global__ void __launch_bounds__(kTermsThreads) terms_kernel(__grid_constant__ TermsArguments const args) {
  int64_t index = int64_t(blockIdx.x) * kTermsThreads + threadIdx.x, row = index / (args.pitch / 4);
  int column = 4 * int(index - row * (args.pitch / 4));
  wait_for_previous_kernel();
  if (row >= args.rows) return;
  float values[4];
  MOE_UNROLL
  for (int i = 0; i < 4; ++i) values[i] = column + i < args.columns ? args.matrix[row * args.stride + column + i] : 0.f;
  TermPairs pairs[] = {{values[0], values[1]}, {values[2], values[3]}};
  MOE_UNROLL
  for (int term = 0; term < kTerms; ++term) {
    auto word = [&](int p) {
      if (args.marked) return pairs[p].marked(term);
      auto kept = [&](float value) { return term == 0 || !isinf(value); };
      return pairs[p].words[term] &
             ((kept(values[2 * p]) ? 0xffffu : 0u) | (kept(values[2 * p + 1]) ? 0xffff0000u : 0u));
    };
    auto* target = static_cast<uint16_t*>(args.terms) + (row * kTerms + term) * args.pitch + column;
    *reinterpret_cast<uint2*>(target) = {word(0), word(1)};
  }
}

inline cudaError_t launch_terms(Queue queue, TermsArguments const& args) {
  unsigned ctas = (int64_t(args.rows) * (args.pitch / 4) + kTermsThreads - 1) / kTermsThreads;
  return launch<terms_kernel>({ctas, kTermsThreads}, queue, args);
}

struct SumArguments {
  void const* x;  // [tokens, hidden]
  int64_t x_stride;
  float const* weight;  // [experts, hidden]
  int64_t weight_stride;
  bool const* mask;       // [tokens], or null
  float const* products;  // [tokens, experts, kTerms]
  float* logits;          // [tokens, experts]
  int tokens, hidden, experts;
  Dtype x_dtype;
};

// A warp takes a token.
__global__ void __launch_bounds__(kTermsThreads) sum_terms_kernel(__grid_constant__ SumArguments const args) {
  int64_t token = int64_t(blockIdx.x) * (kTermsThreads / 32) + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (token >= args.tokens) return;
  bool real = !args.mask || args.mask[token];
  for (int first = 0; first < args.experts; first += 32) {
    int expert = least(first + threadIdx.x % 32, args.experts - 1);
    float const* terms = args.products + (token * args.experts + expert) * kTerms;
    float z[] = {terms[0] + (terms[1] + terms[2])};
    bool exists = first + threadIdx.x % 32 == expert;
    recompute_nans(args, z, token, real && exists, [&](int) { return expert; });
    if (exists) args.logits[token * args.experts + expert] = z[0];
  }
}

inline cudaError_t launch_sum_terms(Queue queue, SumArguments const& args) {
  return launch<sum_terms_kernel>({ceil_div(args.tokens, kTermsThreads / 32), kTermsThreads}, queue, args);
}

}  // namespace moe_gate
