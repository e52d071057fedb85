// The warp that feeds the backward kernel's arithmetic. It draws a tile only once the last one's copies have started:
// tiles are long, and one drawn early would be kept from an idle CTA.
#pragma once

#include "attention/backward/storage.cuh"

namespace moe_gate::attention::backward {

// A sequence may start anywhere, so the TMA engine cannot copy these. Rows past its end get zeros.
template <class Config>
MOE_DEVICE void load_row_terms(Arguments const& args, Work const& work, int head, int block, int stage,
                               Storage<Config>& storage) {
  int first = (work.batch * args.q.heads + head) * args.q.length + work.first_query;
  MOE_UNROLL
  for (int row = 0; row < Config::kBlockQueries; row += 32) {
    int own = row + threadIdx.x % 32, query = block * Config::kBlockQueries + own;
    auto copy = [&](float* target, float const* source) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target + own)),
                   "l"(source + first + least(query, work.queries - 1)), "r"(query < work.queries ? 4 : 0)
                   : "memory");
    };
    copy(storage.lse_log2[stage], args.lse_log2);
    copy(storage.delta[stage], args.delta);
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&storage.q_ring.full[stage]))
               : "memory");
}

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
        Cursor<Storage<Config>::kQueryStages> at{steps};
        copy(storage.q_ring, at, storage.q, params.q, position, head);
        load_row_terms(params.args, work, head, block, at.stage(), storage);
        copy(storage.d_out_ring, Cursor<Config::kOutStages>{steps}, storage.d_out, params.d_out, position, head);
        if (block == work.end - 1 && head == work.head) {  // The values have one stage, which is the last to be free.
          copy(storage.v_ring, Cursor<1>{tiles}, &storage.v, params.v, work.first_key, work.key_head);
        }
      }
    }
    ++tiles;
  }
  announce(Work{});
  asm volatile("cp.async.wait_all;" ::: "memory");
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
