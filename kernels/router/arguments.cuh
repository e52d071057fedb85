// What the host passes to every forward kernel.
//
// What is fixed at compile time comes as a `Rule`, a struct in the generated source with
//   Score                                   one of scores.cuh
//   kExperts, kTopK
//   kGroups, kTopGroups, kGroupTop          all 1 when no group is left out
//   kSelectionBias, kSoftcap                whether there is one
//   kFloat32Weight                          the GEMM multiplies bfloat16 tokens by the weight's terms: see float32.cuh
//   kHistogram                              calls fill quantile balancing's histogram, and never replay
//   kPlainLogits                            a promise that there is neither a linear bias nor rounding
#pragma once

#include "common/dtype.cuh"
#include "common/launch.cuh"

namespace moe_gate {

// The part of the rule that is read at run time.
struct Weighting {
  float scale;
  float softcap;
  int renormalize;
  int int64_ids;
};

struct Statistics {
  int64_t* counts;  // [experts]
  float* shares;    // [experts]
  float* balance;
  float* z;
  float* records;  // workspace: see stats.cuh
};

// Pointers are null for what is absent or not wanted.
struct Arguments {
  void const* x;  // [tokens, hidden], or the logits [tokens, experts]
  int64_t x_stride;
  void const* weight;  // [experts, hidden]
  int64_t weight_stride;
  int tokens, hidden;  // A kernel's first loads need only these six, which share a line of the constant cache.

  void const* bias;            // [experts]
  void const* selection_bias;  // [experts]
  bool const* mask;            // [tokens]
  union {                      // A replay makes no choice, and so has no cutoffs to count.
    int64_t const* replay;     // [tokens, K]
    int* histogram;            // [experts, bins], if Rule::kHistogram: see histogram.cuh
  };

  void* weights;  // [tokens, K]
  void* ids;      // [tokens, K]
  void* logits;   // [tokens, experts]
  float* picked;  // [tokens, K]: the chosen experts' logits
  Statistics stats;
  void* workspace;  // the decode or tiled kernel's partial logits, or the persistent one's terms of a float32 weight

  Dtype x_dtype, bias_dtype, selection_bias_dtype;
  Dtype rounding;  // of the logits; float32 leaves them alone
  Dtype weights_dtype, logits_dtype;
  Weighting weighting;

  bool is_inference() const { return !(replay || picked || stats.records); }

  // The same arguments if `is_inference`, and the compiler knows it. A lone warp pays even to jump over an option.
  MOE_DEVICE Arguments for_inference() const {
    Arguments known = *this;
    known.replay = nullptr, known.picked = nullptr, known.stats.records = nullptr;
    return known;
  }
};

}  // namespace moe_gate
