// The two warps that feed the backward kernel's arithmetic.
#pragma once

#include "attention/backward/storage.cuh"

namespace moe_gate::attention::backward {

// One warp brings each query's log-sum-exp and delta. A sequence may start anywhere, so the TMA engine cannot copy
// them. They wait in registers for their stage, and rows past the sequence's end get zeros.
template <class Config>
MOE_DEVICE void load_row_terms(Arguments const& args, Storage<Config>& storage) {
  constexpr int kOwn = Config::kBlockQueries / 32;
  int lane = threadIdx.x % 32;
  Cursor<Storage<Config>::kQueryStages> at;
  for (Cursor<2> work_at;; work_at.advance()) {
    storage.work_ring.wait(work_at);
    Work const& work = storage.work[work_at.stage()];
    if (work.key_rows == 0) return;
    MOE_NO_UNROLL
    for (int block = work.end - 1; block >= work.begin; --block) {
      MOE_NO_UNROLL
      for (int head = work.head; head < work.head + args.pack; ++head, at.advance()) {
        int query = block * Config::kBlockQueries + lane, left = work.queries - query;
        int first = (work.batch * args.q.heads + head) * args.q.length + work.first_query + query;
        float const *lse_source = args.lse_log2 + first, *delta_source = args.delta + first;
        float lse[kOwn] = {}, delta[kOwn] = {};
        MOE_UNROLL
        for (int i = 0; i < kOwn; ++i) {
          if (32 * i < left) lse[i] = lse_source[32 * i], delta[i] = delta_source[32 * i];
        }
        Barrier& full = storage.q_ring.acquire(at);
        MOE_UNROLL
        for (int i = 0; i < kOwn; ++i) {
          storage.lse_log2[at.stage()][32 * i + lane] = lse[i], storage.delta[at.stage()][32 * i + lane] = delta[i];
        }
        full.arrive();
      }
    }
    storage.work_ring.template release<1>(work_at);
  }
}

// The other draws the tiles and starts their copies. It draws one only once the last one's copies have started: tiles
// are long, and one drawn early would be kept from an idle CTA.
template <class Scheduler, class Config, class Grid>
MOE_DEVICE void load_tiles(Params const& params, Grid const& grid, Storage<Config>& storage) {
  Cursor<2> work_at;
  unsigned tiles = 0, steps = 0;  // `tiles` counts those that have steps
  auto announce = [&](Work const& work) {
    Barrier& full = storage.work_ring.acquire(work_at);
    if (elect_one()) storage.work[work_at.stage()] = work, full.arrive();
    work_at.advance();
  };
  // A CTA draws even its first tile. So whichever tile a deterministic launch waits for, a running CTA has it.
  for (Scheduler drawn(grid, grid.tickets.after(0, 0), 0); drawn.valid(); drawn.advance()) {
    Work const work = describe<Config>(params, drawn.tile());
    announce(work);
    if (agreed(work.begin >= work.end)) continue;

    auto copy = [&](auto& ring, auto at, auto* stages, CUtensorMap const& map, int position, int head) {
      Barrier& full = ring.acquire(at);
      if (elect_one()) stages[at.stage()].load(map, work.batch, position, head, full);
    };
    copy(storage.k_ring, Cursor<Config::kKeyStages>{tiles}, storage.k, params.k, work.first_key, work.key_head);
    MOE_NO_UNROLL
    for (int block = work.end - 1; block >= work.begin; --block) {
      MOE_NO_UNROLL
      for (int head = work.head; head < work.head + params.args.pack; ++head, ++steps) {
        int position = work.first_query + block * Config::kBlockQueries;
        copy(storage.q_ring, Cursor<Storage<Config>::kQueryStages>{steps}, storage.q, params.q, position, head);
        copy(storage.d_out_ring, Cursor<Config::kOutStages>{steps}, storage.d_out, params.d_out, position, head);
        if (block == work.end - 1 && head == work.head) {  // The values have one stage, which is the last to be free.
          copy(storage.v_ring, Cursor<1>{tiles}, storage.v, params.v, work.first_key, work.key_head);
        }
      }
    }
    ++tiles;
  }
  announce(Work{});
}

template <class Config>
MOE_DEVICE void load(Params const& params, Storage<Config>& storage) {
  if (params.args.cu_seqlens_q) {
    load_tiles<PaddedRaggedScheduler>(params, params.ragged, storage);
  } else {
    load_tiles<LongestFirstScheduler>(params, params.dense, storage);
  }
}

}  // namespace moe_gate::attention::backward
