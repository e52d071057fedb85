// From the routing to a CTA's tiles. One warp runs ahead of the others, so that its reads of memory never show.
#pragma once

#include "common/slots.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts {

// Every CTA sorts a few slots for itself, which is quicker than another launch. Keys order by bucket and then by slot,
// and a slot's row is the number of lower keys. The first CTA writes the result out for the kernels that follow.
MOE_DEVICE void sort_few_slots(GemmArguments const& args, Storage& storage) {
  int slot = threadIdx.x, key = INT_MAX;
  bool stray = false;
  if (slot < kFewSlots) {
    int bucket[1];
    stray = load_buckets(args, slot, 0, args.slots, bucket);
    storage.keys[slot] = key = slot < args.slots ? (stray ? args.experts : bucket[0]) * kFewSlots + slot : INT_MAX;
  }
  __syncthreads();
  auto count_below = [&](int bound) {
    int count = 0;
    for (int i = 0; i < args.slots; i += 4) {
      int4 keys = reinterpret_cast<int4 const&>(storage.keys[i]);
      count += (keys.x < bound) + (keys.y < bound) + (keys.z < bound) + (keys.w < bound);
    }
    return count;
  };
  if (slot < args.slots) {
    int row = count_below(key);
    storage.order[row] = slot;
    if (blockIdx.x == 0) args.positions[slot] = stray ? kStray : row, args.order[row] = slot;
  }
  for (int expert = kThreads - 1 - threadIdx.x; expert < args.experts; expert += kThreads) {
    storage.offsets[expert] = count_below((expert + 1) * kFewSlots);
    if (blockIdx.x == 0) args.offsets[expert] = storage.offsets[expert];
  }
}

// By all threads.
MOE_DEVICE void read_routing(GemmArguments const& args, Storage& storage) {
  if (args.ids) {
    sort_few_slots(args, storage);
  } else {
    for (int expert = threadIdx.x; expert < args.experts; expert += kThreads)
      storage.offsets[expert] = args.offsets[expert];
  }
  __syncthreads();
}

// An expert's `index`-th tile of `rows` by `columns`. Columns run fastest, in bands.
MOE_DEVICE Tile banded(int index, int rows, int columns, int band) {
  int first = index / (band * rows) * band, width = least(band, columns - first), within = index - first * rows;
  return {within / width, first + within % width};
}

class TileAnnouncer {
 public:
  MOE_DEVICE TileAnnouncer(Params const& params, Storage& storage)
      : params_(params),
        storage_(storage),
        experts_{storage.offsets, params.args.experts, params.args.rows},
        cluster_(params.tiling.cluster),
        rank_(blockIdx.x % cluster_) {}

  // An expert's rows are shared out evenly, in eights, over as few tiles as hold them.
  MOE_DEVICE void linear() {
    RaggedGrid grid = params_.ragged;
    grid.segments = experts_;
    for (RaggedScheduler tiles(grid, blockIdx.x / cluster_, gridDim.x / cluster_); tiles.valid(); tiles.advance()) {
      Tile ragged = tiles.tile();
      int expert = ragged.row / grid.rows, columns = grid.columns(expert), rows = grid.rows.value;
      if (expert == experts_.cuts) break;  // the slots that are not kept
      Tile tile = banded((ragged.column - expert) * rows + ragged.row, rows, columns, params_.tiling.band);
      int length = experts_.length(expert), eights = ceil_div(length, 8), parts = columns * cluster_;
      auto start = [&](int part) { return least(length, 8 * (eights / parts * part + least(part, eights % parts))); };
      int part = tile.column * cluster_ + rank_, steps = ceil_div(params_.args.inputs, kTileDepth);
      announce({expert, tile.row, experts_.begin(expert) + start(part), start(part + 1) - start(part), 0, steps});
    }
    announce({-1});
  }

  MOE_DEVICE void outer() {
    TileGrid const& grid = params_.dense;
    for (StaticPersistentScheduler tiles(grid, blockIdx.x / cluster_, gridDim.x / cluster_); tiles.valid();
         tiles.advance()) {
      auto [expert, row, column] = tiles.tile();
      Tile tile = banded(row * grid.splits.value + column, grid.columns.value, grid.splits.value, params_.tiling.band);
      int length = experts_.length(expert), first_input = (tile.column * cluster_ + rank_) * kMostRows;
      announce({expert, tile.row, experts_.begin(expert), length, first_input, ceil_div(length, kTileDepth)});
    }
    announce({-1});
  }

 private:
  MOE_DEVICE void announce(Work const& work) {
    int const* order = params_.args.ids ? storage_.order : params_.args.order;
    int lane = threadIdx.x % 32, slots[kMostRows / 32];
    MOE_UNROLL
    for (int i = 0; i < kMostRows / 32; ++i) {
      int row = lane + 32 * i;
      slots[i] = row >= work.rows ? 0 : order ? order[work.first_row + row] : work.first_row + row;
    }
    Barrier& full = storage_.work_ring.acquire(at_);
    MOE_UNROLL
    for (int i = 0; i < kMostRows / 32; ++i) storage_.slots[at_.stage()][lane + 32 * i] = slots[i];
    if (lane == 0) storage_.work[at_.stage()] = work;
    full.arrive();
    at_.advance();
  }

  Params const& params_;
  Storage& storage_;
  Segments experts_;
  int cluster_, rank_;
  Cursor<kWorkStages> at_;
};

}  // namespace moe_gate::experts
