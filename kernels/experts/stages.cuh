// The stages of operands as a mainloop walks through them.
#pragma once

#include "common/cluster.cuh"
#include "common/wgmma_chain.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts {

class Stages {
 public:
  MOE_DEVICE Stages(Params const& params, Storage& storage) : params_(params), storage_(storage) {}

  MOE_DEVICE int index() const { return at_.stage(); }
  MOE_DEVICE char* data() const { return storage_.stage(params_, at_.stage()); }

  // Gathered rows come by cp.async and are read by wgmma, for which PTX asks for a proxy fence. The copies' own arrival
  // cannot carry one, and one here costs the mainloop 4% of its cycles. The barrier's phase ends only once the bytes
  // are in shared memory, which has no cache that either side could have left stale.
  MOE_DEVICE void wait() const { storage_.operands.wait(at_); }

  MOE_DEVICE bool is_full() const { return storage_.operands.full[at_.stage()].has_ended(at_.parity()); }

  // Returns the stage that it leaves.
  MOE_DEVICE int advance() {
    int left = at_.stage();
    at_.advance(params_.stages);
    return left;
  }

  // Every CTA of the cluster copies into the stage, so each is told. A negative stage is none.
  MOE_DEVICE void release(int stage) const {
    int lane = threadIdx.x % 32;
    if (stage >= 0 && lane < params_.tiling.cluster) cluster::arrive_on(storage_.operands.empty[stage], lane);
  }

  // The same, for a stage that threads have read from themselves and not only through wgmma. Each answers for its own.
  // Without kPairs, the kernel never has a cluster.
  template <bool kPairs = true>
  MOE_DEVICE void release_by_all(int stage) const {
    storage_.operands.empty[stage].arrive();
    if (kPairs && params_.tiling.cluster > 1 && elect_one())
      cluster::arrive_on(storage_.operands.empty[stage], ~blockIdx.x & 1);
  }

 private:
  Params const& params_;
  Storage& storage_;
  RuntimeCursor at_;
};

template <int Blocks, int Values>
MOE_DEVICE void pin_all(float (&sums)[Blocks][Values]) {
  MOE_UNROLL
  for (int block = 0; block < Blocks; ++block) pin(sums[block]);
}

}  // namespace moe_gate::experts
