// A kernel's sizes, its shared memory, and the rings through which its warps pass work and operands.
#pragma once

#include "attention/problem.cuh"
#include "common/pipeline.cuh"
#include "common/tile_store.cuh"

namespace moe_gate::attention {

// `Config` has kDtype, kHeadDim, kValueDim, kWarpgroups (that do the arithmetic, on 64 queries each), kBlockKeys,
// kStages and kQueryStages.
template <class Config>
struct alignas(1024) Storage {
  static constexpr int kMathWarps = 4 * Config::kWarpgroups, kQueryRows = 16 * kMathWarps;
  using Queries = Operand<kQueryRows, Config::kHeadDim>;
  using Keys = Operand<Config::kBlockKeys, Config::kHeadDim>;
  using Values = Operand<Config::kBlockKeys, Config::kValueDim>;

  Queries q[Config::kQueryStages];
  Keys k[Config::kStages];
  Values v[Config::kStages];
  StoreStaging out[kMathWarps];
  Work work[2];
  Ring<2> work_ring;
  Ring<Config::kQueryStages> q_ring;
  Ring<Config::kStages> k_ring, v_ring;

  MOE_DEVICE void initialize() {
    work_ring.initialize(kMathWarps + 1);
    q_ring.initialize(kMathWarps);
    k_ring.initialize(kMathWarps);
    v_ring.initialize(kMathWarps);
    Barrier::publish();
  }
};

}  // namespace moe_gate::attention
