// The ring of shared-memory stages through which a producer passes operands or work to its consumers.
#pragma once

#include "common/barrier.cuh"

namespace moe_gate {

// A thread's place in a ring of `Stages` stages.
template <int Stages>
struct Cursor {
  static_assert(ceil_pow2(Stages) == Stages, "the count may wrap");
  unsigned count = 0;
  MOE_DEVICE int stage() const { return count % Stages; }
  MOE_DEVICE int parity() const { return count / Stages % 2; }
  MOE_DEVICE void advance() { ++count; }
  MOE_DEVICE Cursor previous() const { return {count - 1}; }
};

// A thread's place in a ring whose length is known only at run time.
struct RuntimeCursor {
  int index = 0, lap = 0;
  MOE_DEVICE int stage() const { return index; }
  MOE_DEVICE int parity() const { return lap; }
  MOE_DEVICE void advance(int stages) {
    if (++index == stages) index = 0, lap ^= 1;
  }
};

// The barriers of up to `Stages` stages. `At` is either kind of cursor.
template <int Stages>
struct Ring {
  Barrier full[Stages], empty[Stages];

  // Follow it with `Barrier::publish`. A stage is full once `producers` threads have arrived, and free again once
  // `consumers` threads have released it.
  MOE_DEVICE void initialize_stage(int stage, int consumers, int producers = 1) {
    full[stage].initialize(producers), empty[stage].initialize(consumers);
  }

  // At least the first `stages`, by one thread. That is quicker than by a lane each: lanes take turns, behind a fence.
  MOE_DEVICE void initialize_first(int stages, int consumers, int producers = 1) {
    static_assert(Stages % 4 == 0);
    MOE_NO_UNROLL
    for (int first = 0; first < stages; first += 4) {
      MOE_UNROLL
      for (int i = 0; i < 4; ++i) initialize_stage(first + i, consumers, producers);
    }
  }

  MOE_DEVICE void initialize(int consumers) {
    for (int stage = 0; stage < Stages; ++stage) initialize_stage(stage, consumers);
  }

  // Waits until the stage is free, as it is on the first lap, and returns the barrier that announces its content.
  template <class At>
  MOE_DEVICE Barrier& acquire(At at) {
    empty[at.stage()].wait(at.parity() ^ 1);
    return full[at.stage()];
  }

  template <class At>
  MOE_DEVICE void wait(At at) const {
    full[at.stage()].wait(at.parity());
  }

  // By every thread of a consumer, which is `Threads` of them.
  template <int Threads = 32, class At>
  MOE_DEVICE void release(At at) {
    if (threadIdx.x % Threads == 0) empty[at.stage()].arrive();
  }
};

}  // namespace moe_gate
