// Warpgroups that start their GEMMs in turn, so that the tensor cores work for one while the others do the rest.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

// It takes a named barrier for each warpgroup, from `FirstBarrier` on. Once one stops, the others get one turn at most.
template <int Warpgroups, int FirstBarrier>
class PingPong {
 public:
  MOE_DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == Warpgroups - 1) end_turn();
  }

  MOE_DEVICE void await_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(FirstBarrier + warpgroup_) : "memory"); }

  MOE_DEVICE void end_turn() const {
    int next = warpgroup_ + 1 == Warpgroups ? 0 : warpgroup_ + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(FirstBarrier + next) : "memory");
  }

 private:
  int warpgroup_;
};

}  // namespace moe_gate
