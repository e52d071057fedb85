// The backward kernel's sizes, its shared memory, and the rings through which its warps pass work and operands.
#pragma once

#include "attention/backward/problem.cuh"
#include "attention/backward/step.cuh"

namespace moe_gate::attention::backward {

// `Config` has kDtype, kHeadDim, kValueDim, kBlockKeys, kBlockQueries, kKeyStages and kOutStages.
template <class Config>
struct alignas(1024) Storage : StepSizes<Config> {
  using Sizes = StepSizes<Config>;
  static constexpr int kQueries = Config::kBlockQueries, kQueryStages = 2;

  typename Sizes::Keys k[Config::kKeyStages];
  typename Sizes::Values v[1];
  typename Sizes::Queries q[kQueryStages];
  typename Sizes::Outs d_out[Config::kOutStages];
  StoreStaging d_scores[2][kQueries / 64][kMathWarps];  // transposed: each warp's 16 keys by 64 queries
  float d_q[kWarpgroups][64][kTileDepth];               // a piece on its way out, as `SumsLayout` has it
  float lse_log2[kQueryStages][kQueries], delta[kQueryStages][kQueries];  // they travel with `q`
  Work work[2];
  Ring<2> work_ring;
  Ring<Config::kKeyStages> k_ring;
  Ring<1> v_ring, d_q_ring[kWarpgroups];
  Ring<kQueryStages> q_ring;
  Ring<Config::kOutStages> d_out_ring;

  MOE_DEVICE void initialize() {
    // Racecheck wants each reader to arrive itself: the math warps, the warp of the row terms, and the adding threads.
    work_ring.initialize(32 * (kMathWarps + 1) + kWarpgroups);
    k_ring.initialize(kMathWarps);
    v_ring.initialize(kMathWarps);
    d_out_ring.initialize(kMathWarps);
    for (int stage = 0; stage < kQueryStages; ++stage) q_ring.initialize_stage(stage, 32 * kMathWarps, 1 + 32);
    for (Ring<1>& ring : d_q_ring) ring.initialize_stage(0, 1, 4);
    Barrier::publish();
  }
};

}  // namespace moe_gate::attention::backward
