// A kernel's sizes, its shared memory, and the rings through which its warps pass work and operands.
#pragma once

#include "attention/problem.cuh"
#include "common/pipeline.cuh"
#include "common/tile_store.cuh"

namespace moe_gate::attention {

// `Config` has kDtype, kHeadDim, kWarpgroups (that do the arithmetic, on 64 queries each), kBlockKeys and kStages.
// An operand is a slab of [rows, kTileDepth] for every 64 elements of the head.
template <class Config>
struct alignas(1024) Storage {
  static constexpr int kSlabs = Config::kHeadDim / kTileDepth, kMathWarps = 4 * Config::kWarpgroups;
  static constexpr int kQueryRows = 16 * kMathWarps;
  static constexpr int kQuerySlab = kQueryRows * kTileRowBytes, kKeySlab = Config::kBlockKeys * kTileRowBytes;

  char q[2][kSlabs * kQuerySlab];
  char k[Config::kStages][kSlabs * kKeySlab];
  char v[Config::kStages][kSlabs * kKeySlab];
  StoreStaging out[kMathWarps];
  Work work[2];
  Ring<2> work_ring, q_ring;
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
