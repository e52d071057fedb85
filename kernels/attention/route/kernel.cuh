// The kernel of `route_blocks`: one warp draws tiles and starts their copies, and two warpgroups run the mainloop.
#pragma once

#include "attention/route/mainloop.cuh"
#include "attention/route/merge.cuh"
#include "common/workspace.cuh"

namespace moe_gate::attention::route {

constexpr int kThreads = 128 + 32 * kMathWarps;

template <class Scheduler, class Config, class Grid>
MOE_DEVICE void produce(Params const& params, Grid const& grid, Storage<Config>& storage) {
  Cursor<1> q_at;
  Cursor<kStages> k_at;
  for (Scheduler tiles(grid, blockIdx.x, gridDim.x); tiles.valid(); tiles.advance(), q_at.advance()) {
    Work work = describe<Config>(params, tiles.tile());
    if (threadIdx.x == 0) {
      Barrier& full = storage.q_ring.acquire(q_at);
      storage.work = work;
      storage.q.load(params.q, work.batch, work.first_query, work.head, full,
                     params.ragged.width.value * params.pack.value);
      for (int step = work.begin; step < work.end; ++step, k_at.advance()) {
        int row = work.first_row + step * kStepRows;
        storage.k[k_at.stage()].load(params.k, work.batch, row, work.head / params.group, storage.k_ring.acquire(k_at));
      }
    }
    __syncwarp();
  }
  if (threadIdx.x == 0) {
    Barrier& full = storage.q_ring.acquire(q_at);
    storage.work = {};
    full.arrive();
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, 1) route_kernel(__grid_constant__ Params const params) {
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage<Config>*>(shared);
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (threadIdx.x == 0)
    storage.q_ring.initialize(32 * kMathWarps), storage.k_ring.initialize(kMathWarps), Barrier::publish();
  if (threadIdx.x == 32) prefetch_map(params.q), prefetch_map(params.k);
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp > 0) return;
    if (params.args.cu_seqlens_q) produce<PaddedRaggedScheduler>(params, params.ragged, storage);
    else produce<LongestFirstScheduler>(params, params.dense, storage);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Mainloop<Config>(params, storage, warp / 4 - 1).run();
  }
}

__device__ WorkspacePool<(4 << 20)> ticket_pool;

template <class Config>
cudaError_t launch_route(Queue queue, Arguments const& args) {
  int positions = kTileRows / args.pack, packs = args.q.heads / args.pack;
  void* counters;
  MOE_TRY(ticket_pool.borrow(ticket_pool, queue, sizeof(Tickets::Counters), counters));
  Tickets tickets{static_cast<Tickets::Counters*>(counters)};

  Params params{{}, {}, args, args.pack, args.q.heads / args.k.heads, args.block_size};
  MOE_TRY(encode_tiles(params.q, args.q, positions, args.pack));
  MOE_TRY(encode_tiles(params.k, Config::kMean ? args.means : args.k, kStepRows, 1));
  params.dense = {{args.q.batch * packs, ceil_div(args.q.length, positions), args.splits}, args.section_rows, tickets};
  params.ragged = {{args.cu_seqlens_q, args.sequences + 1, args.q.length}, positions, packs, args.splits, tickets};

  if constexpr (Config::kMean) {
    dim3 places(args.k.batch * (args.means.length / kMeanRows) * args.k.heads);
    MOE_TRY(launch<means_kernel<Config::kDtype>>({places, kMeanThreads}, queue, args));
  }
  dim3 ctas(args.cu_seqlens_q ? PaddedRaggedScheduler::ctas(params.ragged, args.resident_ctas)
                              : LongestFirstScheduler::ctas(params.dense, args.resident_ctas));
  MOE_TRY(launch<route_kernel<Config>>({ctas, kThreads, sizeof(Storage<Config>)}, queue, params));
  if (args.splits == 1) return cudaSuccess;
  return launch<merge_kernel>({dim3(ceil_div(args.output_rows(), kMergeWarps)), 32 * kMergeWarps}, queue, args);
}

}  // namespace moe_gate::attention::route
