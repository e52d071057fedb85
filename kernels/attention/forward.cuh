// Attention's forward kernel: a producer warpgroup, and two or three that run the mainloop and the epilogue.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/merge.cuh"
#include "attention/producer.cuh"
#include "common/workspace.cuh"

namespace moe_gate::attention {

template <class Config>
constexpr int kThreads = 128 * (Config::kWarpgroups + 1);

template <class Config>
__global__ void __launch_bounds__(kThreads<Config>, 1) forward_kernel(__grid_constant__ Params const params) {
  constexpr int kMathRegisters = Config::kWarpgroups == 3 ? 160 : Config::kValueDim > 128 ? 240 : 232;
  constexpr int kProducerRegisters = Config::kWarpgroups == 3 ? 32 : 504 - 2 * kMathRegisters;
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage<Config>*>(shared);
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) storage.initialize();
  if (threadIdx.x == 32) prefetch_map(params.q), prefetch_map(params.k), prefetch_map(params.v);
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == 0) {
      schedule(params, storage);
    } else if (warp == 1 && elect_one()) {
      load(params, storage);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters));
    Mainloop<Config>(params, storage, warp / 4 - 1).run([&](Work const& work, auto const& result) {
      store_result(params, work, result, storage);
    });
  }
}

__device__ WorkspacePool<(4 << 20)> ticket_pool;

inline int count_ctas(Params const& params) {
  int resident = params.args.resident_ctas;
  switch (params.args.schedule) {
    case Schedule::kSingleTile:
      return SingleTileScheduler::ctas(params.dense.tiles, resident);
    case Schedule::kStatic:
      return StaticPersistentScheduler::ctas(params.dense.tiles, resident);
    case Schedule::kLongestFirst:
      return LongestFirstScheduler::ctas(params.dense, resident);
    default:
      return PaddedRaggedScheduler::ctas(params.ragged, resident);
  }
}

template <class Config>
cudaError_t launch_forward(Queue queue, Arguments const& args) {
  static_assert(sizeof(Storage<Config>) <= 227 * 1024);
  int positions = Storage<Config>::kQueryRows / args.pack, packs = args.heads() / args.pack;
  void* counters = nullptr;
  if (args.schedule == Schedule::kLongestFirst || args.schedule == Schedule::kRagged) {
    MOE_TRY(ticket_pool.borrow(ticket_pool, queue, sizeof(Tickets::Counters), counters));
  }
  Tickets tickets{static_cast<Tickets::Counters*>(counters)};

  Params params{};
  MOE_TRY(encode_tiles(params.q, args.q, positions, args.pack));
  MOE_TRY(encode_tiles(params.k, args.k, Config::kBlockKeys, 1));
  MOE_TRY(encode_tiles(params.v, args.v, Config::kBlockKeys, 1));
  params.args = args;
  params.pack = args.pack;
  params.group = args.heads() / args.k.heads;
  TileGrid tiles{args.q.batch * packs, ceil_div(args.length(), positions), args.splits};
  params.dense = SectionedGrid(tiles, args.section_rows, tickets);
  params.ragged = {{args.cu_seqlens_q, args.sequences + 1, args.length()}, positions, packs, args.splits, tickets};
  params.scale_log2 = args.scale * kLog2E;

  Geometry geometry{dim3(count_ctas(params)), kThreads<Config>, sizeof(Storage<Config>)};
  MOE_TRY(launch<forward_kernel<Config>>(geometry, queue, params));
  if (args.splits == 1) return cudaSuccess;
  Geometry rows{dim3(ceil_div(args.output_rows(), kMergeWarps)), 32 * kMergeWarps};
  return launch<merge_kernel<Config::kDtype>>(rows, queue, args);
}

}  // namespace moe_gate::attention
