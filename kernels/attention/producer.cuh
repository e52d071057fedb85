// The two warps that feed the arithmetic. One runs the scheduler, a tile ahead, and the other starts the copies.
// Only the first knows which scheduler it is, so one kernel serves all four.
#pragma once

#include "attention/storage.cuh"

namespace moe_gate::attention {

template <class Scheduler, class Config, class Grid>
MOE_DEVICE void announce_tiles(Params const& params, Grid const& grid, Storage<Config>& storage) {
  Cursor<2> at;
  auto announce = [&](Work const& work) {
    if (threadIdx.x % 32 == 0) {
      storage.work[at.stage()] = work;
      storage.work_ring.full[at.stage()].arrive();
    }
    at.advance();
  };
  for (Scheduler tiles(grid, blockIdx.x, gridDim.x); tiles.valid(); tiles.advance()) {
    announce(describe<Config::kBlockKeys>(params, tiles.tile()));
    storage.work_ring.acquire(at);  // before the next draw: a tile drawn early is kept from an idle CTA
    __syncwarp();
  }
  announce(Work{});
}

template <class Config>
MOE_DEVICE void schedule(Params const& params, Storage<Config>& storage) {
  switch (params.args.schedule) {
    case Schedule::kSingleTile:
      return announce_tiles<SingleTileScheduler>(params, params.dense.tiles, storage);
    case Schedule::kStatic:
      return announce_tiles<StaticPersistentScheduler>(params, params.dense.tiles, storage);
    case Schedule::kLongestFirst:
      return announce_tiles<LongestFirstScheduler>(params, params.dense, storage);
    case Schedule::kRagged:
      return announce_tiles<PaddedRaggedScheduler>(params, params.ragged, storage);
  }
}

// By one thread. Blocks go from last to first, and a block's values follow the next block's keys, as they are used.
template <class Config>
MOE_DEVICE void load(Params const& params, Storage<Config>& storage) {
  Cursor<2> work_at;
  Cursor<Config::kQueryStages> q_at;
  Cursor<Config::kStages> k_at, v_at;
  for (;; work_at.advance()) {
    storage.work_ring.wait(work_at);
    Work const work = storage.work[work_at.stage()];
    storage.work_ring.empty[work_at.stage()].arrive();
    if (work.queries == 0) return;
    if (work.begin >= work.end) continue;

    auto copy = [&](auto& ring, auto& at, auto& stages, CUtensorMap const& map, int head, int row, int rows) {
      stages[at.stage()].load(map, work.batch, row, head, ring.acquire(at), rows);
      at.advance();
    };
    constexpr int kKeys = Config::kBlockKeys;
    int row = work.first_key + (work.end - 1) * kKeys, query_rows = params.ragged.width.value * params.pack.value;
    copy(storage.q_ring, q_at, storage.q, params.q, work.head, work.first_query, query_rows);
    copy(storage.k_ring, k_at, storage.k, params.k, work.key_head, row, kKeys);
    MOE_NO_UNROLL
    for (int left = work.end - work.begin; left > 0; --left, row -= kKeys) {
      if (left > 1) copy(storage.k_ring, k_at, storage.k, params.k, work.key_head, row - kKeys, kKeys);
      copy(storage.v_ring, v_at, storage.v, params.v, work.key_head, row, kKeys);
    }
  }
}

}  // namespace moe_gate::attention
