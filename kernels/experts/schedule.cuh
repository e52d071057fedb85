// From the routing to a CTA's tiles. One warp runs ahead of the others, so that its reads of memory never show.
#pragma once

#include "common/slots.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts {

// Every CTA sorts a few slots for itself, which is quicker than another launch. Keys order by bucket and then by slot,
// and a slot's row is the number of lower keys.
//
// The scheduler then walks the rows and not the many idle experts: `ends` cuts them into a segment for each row, which
// is its expert's rows if it is the last of them, and else empty.
MOE_DEVICE void sort_slots(GemmArguments const& args, OwnSort& sort, int threads) {
  auto& [keys, order, ends] = sort;
  int slot = threadIdx.x, bucket[1];
  bool stray = false, writes = args.sort == Sort::kOwn && blockIdx.x == gridDim.x - 1;  // the CTA with the least to do
  if (slot < round_up(args.slots, 4)) {
    stray = load_buckets(args, slot, 0, args.slots, bucket);
    if (stray) bucket[0] = args.experts;
    keys[slot] = slot < args.slots ? bucket[0] * kMostOwnSort + slot : INT_MAX;
  }
  __syncthreads();
  auto count_below = [&](int4 keys, int bound) {
    return (keys.x < bound) + (keys.y < bound) + (keys.z < bound) + (keys.w < bound);
  };
  auto* fours = reinterpret_cast<int4 const*>(keys);
  if (slot < args.slots) {
    int first = bucket[0] * kMostOwnSort, begin = 0, row = 0, end = 0;
    MOE_NO_UNROLL
    for (int i = 0; 4 * i < args.slots; ++i) {
      int4 four = fours[i];
      begin += count_below(four, first), row += count_below(four, first + slot),
          end += count_below(four, first + kMostOwnSort);
    }
    order[row] = slot;
    ends[row] = row == end - 1 && bucket[0] < args.experts ? end : begin;
    if (writes) args.positions[slot] = stray ? kStray : row, args.order[row] = slot;
  }
  if (!writes) return;
  MOE_NO_UNROLL
  for (int expert = threads - 1 - threadIdx.x; expert < args.experts; expert += threads) {
    int end = 0;
    MOE_NO_UNROLL
    for (int i = 0; 4 * i < args.slots; ++i) end += count_below(fours[i], (expert + 1) * kMostOwnSort);
    args.offsets[expert] = end;
  }
}

// An expert's `index`-th tile of `rows` by `columns`. Columns run fastest, in even bands of at most `band`.
MOE_DEVICE Tile banded(int index, int rows, int columns, int band) {
  band = ceil_div(columns, ceil_div(columns, band));
  int first = index / (band * rows) * band, width = least(band, columns - first), within = index - first * rows;
  return {within / width, first + within % width};
}

class TileAnnouncer {
 public:
  MOE_DEVICE TileAnnouncer(Params const& params, Storage& storage)
      : params_(params),
        args_(params.args),
        storage_(storage),
        sorts_(args_.sort != Sort::kGiven),
        own_(storage.extra<OwnSort>(params)),
        segments_{sorts_ ? own_.ends : args_.offsets, sorts_ ? args_.slots : args_.experts, args_.rows},
        paired_(params.tiling.cluster - 1) {}

  // An expert's rows are shared out evenly, a few at a time, over as few tiles as hold them.
  template <class Format>
  MOE_DEVICE void linear() {
    constexpr int kUnit = Format::kHasRowsOnM ? kBlock : 8;
    int steps = ceil_div(args_.inputs, Format::kDepth);
    RaggedGrid grid = params_.ragged;
    grid.segments = segments_;
    for (RaggedScheduler tiles(grid, blockIdx.x >> paired_, gridDim.x >> paired_); tiles.valid(); tiles.advance()) {
      Tile ragged = tiles.tile();
      int segment = ragged.row / grid.rows, columns = grid.columns(segment), rows = grid.rows.value;
      if (segment == segments_.cuts) break;  // the slots that are not kept
      int expert = sorts_ ? own_.keys[own_.order[segment]] / kMostOwnSort : segment;
      if (expert < args_.first_expert) continue;
      if (expert >= args_.end_expert) break;
      Work work{expert, ragged.row - segment * rows, segments_.begin(segment), segments_.length(segment), 0, steps};
      if (int parts = columns << paired_; parts > 1) {
        Tile tile = banded(ragged.column * rows + work.output_tile, rows, columns, params_.tiling.band);
        int part = tile.column << paired_ | blockIdx.x & paired_;
        int units = ceil_div(work.rows, kUnit);
        auto start = [&](int part) {
          return least(work.rows, kUnit * (units / parts * part + least(part, units % parts)));
        };
        work = {expert, tile.row, work.first_row + start(part), start(part + 1) - start(part), 0, work.steps};
      }
      if constexpr (kTakesProgress<Format>) work.expert_rows = segments_.length(segment);
      if constexpr (Format::kIsQuantized) announce_run(work);
      else announce(work);
    }
    finish();
  }

  MOE_DEVICE void weight_gradient() {
    TileGrid const& grid = params_.dense;
    for (StaticPersistentScheduler tiles(grid, blockIdx.x >> paired_, gridDim.x >> paired_); tiles.valid();
         tiles.advance()) {
      auto [expert, row, column] = tiles.tile();
      Tile tile = banded(row * grid.splits.value + column, grid.columns.value, grid.splits.value, params_.tiling.band);
      int length = segments_.length(expert), first_input = (tile.column << paired_ | blockIdx.x & paired_) * kMostRows;
      announce({expert, tile.row, segments_.begin(expert), length, first_input, ceil_div(length, kTileDepth)});
    }
    finish();
  }

 private:
  // Here `work.output_tile` counts runs of tiles.
  MOE_DEVICE void announce_run(Work work) {
    work.output_tile *= params_.tiling.run;
    MOE_NO_UNROLL
    for (int end = least(work.output_tile + params_.tiling.run, params_.output_tiles); work.output_tile < end;
         ++work.output_tile) {
      announce(work);
      work.expert_rows = 0;
      if (!params_.ragged.tickets.counters) continue;
      if (!args_.awaited_tiles) wait_for_previous_kernel();  // which clears the tickets
      storage_.wants_tile.wait(~at_.count & 1);
    }
  }

  MOE_DEVICE void announce(Work const& work) {
    int const* order = sorts_ && args_.order ? own_.order : args_.order;
    Barrier& full = storage_.work_ring.acquire(at_);
    int lane = threadIdx.x % 32, slots[kMostRows / 32];
    MOE_UNROLL
    for (int i = 0; i < kMostRows / 32; ++i) {
      int row = lane + 32 * i;
      slots[i] = row >= work.rows ? 0 : order ? order[work.first_row + row] : work.first_row + row;
    }
    MOE_UNROLL
    for (int i = 0; i < kMostRows / 32; ++i) storage_.slots[at_.stage()][lane + 32 * i] = slots[i];
    if (lane == 0) storage_.work[at_.stage()] = work;
    full.arrive();
    at_.advance();
  }

  MOE_DEVICE void finish() {
    Barrier& full = storage_.work_ring.acquire(at_);
    if (threadIdx.x % 32 == 0) storage_.work[at_.stage()].expert = -1;
    full.arrive();
  }

  Params const& params_;
  GemmArguments const& args_;
  Storage& storage_;
  bool sorts_;
  OwnSort const& own_;
  Segments segments_;
  int paired_;  // 1 in a cluster of two
  Cursor<kWorkStages> at_;
};

}  // namespace moe_gate::experts
