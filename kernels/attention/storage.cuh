// A kernel's sizes, its shared memory, and the rings through which its warps pass work and operands.
#pragma once

#include "attention/problem.cuh"
#include "common/dtype.cuh"

namespace moe_gate::attention {

// A thread's place in a ring of stages.
template <int Stages>
struct Cursor {
  unsigned count = 0;
  MOE_DEVICE int stage() const { return count % Stages; }
  MOE_DEVICE int parity() const { return count / Stages % 2; }
  MOE_DEVICE void advance() { ++count; }
  MOE_DEVICE Cursor previous() const { return {count - 1}; }
};

template <int Stages>
struct Ring {
  static_assert(ceil_pow2(Stages) == Stages);
  Barrier full[Stages], empty[Stages];

  MOE_DEVICE void initialize(int reading_warps) {
    for (int i = 0; i < Stages; ++i) full[i].initialize(1), empty[i].initialize(reading_warps);
  }

  // Waits until the stage is free, as it is on the first lap, and returns the barrier that announces its content.
  MOE_DEVICE Barrier& acquire(Cursor<Stages> at) {
    empty[at.stage()].wait(at.parity() ^ 1);
    return full[at.stage()];
  }

  MOE_DEVICE void wait(Cursor<Stages> at) const { full[at.stage()].wait(at.parity()); }

  // By each reading warp.
  MOE_DEVICE void release(Cursor<Stages> at) {
    if (threadIdx.x % 32 == 0) empty[at.stage()].arrive();
  }
};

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
  char out[kMathWarps][16 * kTileRowBytes];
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
