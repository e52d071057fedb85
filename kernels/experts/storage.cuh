// A CTA's warps and shared memory, and the rings through which a tile passes from each kind of warp to the next.
#pragma once

#include "common/pipeline.cuh"
#include "experts/problem.cuh"

namespace moe_gate::experts {

// One warp schedules, one copies weights and two gather activations. Two or four warpgroups multiply, and one runs the
// epilogue.
constexpr int kGatherThreads = 64, kEpilogueThreads = 128;
template <Form kForm>
constexpr int kMathWarps = 4 * kMathWarpgroups<kForm>;
template <Form kForm>
constexpr int kThreads = 128 + 32 * kMathWarps<kForm> + kEpilogueThreads;
constexpr int kMostStages = 12;
constexpr int kWorkStages = 4;  // one tile each for the epilogue, the mainloop, the loads and the scheduler

// A part of a tile's product, rounded to 16 bits, in rows of 16-byte packs. Pack p of row r lies at p ^ r % 8, which
// keeps both its writers and its readers free of bank conflicts.
struct Staging {
  static constexpr int kPacks = kPartOutputs / 8;
  uint4* data;

  MOE_DEVICE uint4& at(int row, int pack) const { return data[row * kPacks + (pack ^ (row & 7))]; }
};

struct OwnSort {
  alignas(16) int keys[kMostOwnSort];
  int order[kMostOwnSort], ends[kMostOwnSort];
};

// The pre-activation on its way to the gradient's epilogue: each thread's two packs, of its next few rows.
struct SavedRows {
  static constexpr int kRows = 4;
  uint4 packs[kRows][2][kEpilogueThreads];
};

// After it come the stages, each the blocks of weights and then the rows of activations, one or two stagings, `OwnSort`
// or `SavedRows` if the launch needs either, and last the scales of a quantised format. It is small enough to leave
// room for four 16-bit stages beside one staging.
struct alignas(1024) Storage {
  Ring<kMostStages> operands;
  Ring<kWorkStages> work_ring;
  Ring<2> parts;
  Barrier scales_read[kMostStages];  // Scales are announced with the first stage that needs them.
  Barrier wants_tile;                // The weights' loader is near the end of its tile.
  Work work[kWorkStages];
  int slots[kWorkStages][kMostRows];  // of a tile's first rows

  MOE_DEVICE char* stage(Params const& params, int index) {
    return reinterpret_cast<char*>(this + 1) + index * params.stage_bytes;
  }
  MOE_DEVICE Staging staging(Params const& params, Cursor<2> part) {
    int index = part.stage() * (params.stagings - 1);
    return {reinterpret_cast<uint4*>(stage(params, params.stages) + index * params.staging_bytes)};
  }
  MOE_DEVICE char* scales(Params const& params, int index) {
    return reinterpret_cast<char*>(this) + params.scales_start + index * params.scale_bytes;
  }
  template <class Extra>
  MOE_DEVICE Extra& extra(Params const& params) {
    return *reinterpret_cast<Extra*>(stage(params, params.stages) + params.stagings * params.staging_bytes);
  }

  // By one thread.
  template <class Format, Form kForm>
  MOE_DEVICE void initialize(Params const& params) {
    int producers = 1 + (params.copies_activations && !Format::kIsQuantized ? 1 : kGatherThreads);
    int consumers =
        kMathWarps<kForm> * (params.tiling.cluster + (Format::kIsQuantized ? 31 : 0));  // as `Stages` releases
    operands.initialize_first(params.stages, consumers, producers);
    work_ring.initialize_first(kWorkStages, kThreads<kForm> - 32, 32);
    for (int part = 0; part < 2; ++part)
      parts.initialize_stage(part, kEpilogueThreads, 32 * kMathWarps<kForm> / kParts<kForm>);
    if constexpr (Format::kIsQuantized) {
      MOE_UNROLL
      for (Barrier& each : scales_read) each.initialize(32 * kMathWarps<kForm>);
      wants_tile.initialize(1);
    }
    Barrier::publish();
  }
};

// The CTA's tiles, as the scheduler's warp announces them. Every other thread walks through them all.
class Tiles {
 public:
  Work work;

  MOE_DEVICE explicit Tiles(Storage& storage) : storage_(storage) { read(); }
  MOE_DEVICE bool valid() const { return work.expert >= 0; }
  MOE_DEVICE int const* slots() const { return storage_.slots[at_.stage()]; }

  MOE_DEVICE void advance() {
    storage_.work_ring.release<1>(at_);
    at_.advance();
    read();
  }

 private:
  MOE_DEVICE void read() {
    storage_.work_ring.wait(at_);
    work = storage_.work[at_.stage()];
  }

  Storage& storage_;
  Cursor<kWorkStages> at_;
};

}  // namespace moe_gate::experts
