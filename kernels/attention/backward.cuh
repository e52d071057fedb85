// Attention's backward kernel. A CTA holds a block of keys and their gradients, and the queries stream past it.
// Two warps load, two warpgroups do the arithmetic, and two threads add up the queries' gradient.
#pragma once

#include "attention/backward/mainloop.cuh"
#include "attention/backward/producer.cuh"
#include "attention/backward/query_sums.cuh"
#include "attention/backward/rows.cuh"

namespace moe_gate::attention::backward {

template <class Config>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(__grid_constant__ Params const params) {
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage<Config>*>(shared);
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) storage.initialize();
  if (threadIdx.x == 32) prefetch_map(params.q), prefetch_map(params.k), prefetch_map(params.v);
  if (threadIdx.x == 64) prefetch_map(params.d_out);
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0) {
      load(params, storage);
    } else if (warp > kWarpgroups) {
      load_row_terms(params.args, storage);
    } else if (elect_one()) {
      add_query_gradients(params, storage, warp - 1);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Mainloop<Config>(params, storage, warp / 4 - 1).run();
  }
}

template <class Config>
cudaError_t launch_backward(Queue queue, Arguments const& args) {
  static_assert(sizeof(Storage<Config>) <= 227 * 1024);
  int packs = args.q.heads / args.pack;
  Tickets tickets{reinterpret_cast<Tickets::Counters*>(args.counters)};

  Params params{};
  MOE_TRY(encode_tiles(params.q, args.q, Config::kBlockQueries, 1));
  MOE_TRY(encode_tiles(params.k, args.k, Config::kBlockKeys, 1));
  MOE_TRY(encode_tiles(params.v, args.v, Config::kBlockKeys, 1));
  MOE_TRY(encode_tiles(params.d_out, args.d_out, Config::kBlockQueries, 1));
  params.args = args;
  params.pack = args.pack;
  params.group = args.q.heads / args.k.heads;
  TileGrid tiles{args.q.batch * packs, ceil_div(args.k.length, Config::kBlockKeys), 1};
  params.dense = SectionedGrid(tiles, args.section_rows, tickets);
  params.ragged = {{args.cu_seqlens_k, args.sequences + 1, args.k.length}, Config::kBlockKeys, packs, 1, tickets};
  params.scale_log2 = args.scale * kLog2E;

  int ctas = args.cu_seqlens_q ? PaddedRaggedScheduler::ctas(params.ragged, args.resident_ctas)
                               : LongestFirstScheduler::ctas(params.dense, args.resident_ctas);
  MOE_TRY(launch<prepare_kernel<Config>>(QueryRow::geometry(args.q), queue, args));
  MOE_TRY(launch<backward_kernel<Config>>({dim3(ctas), kThreads, sizeof(Storage<Config>)}, queue, params));
  return launch<finish_kernel<Config>>(QueryRow::geometry(args.q), queue, args);
}

}  // namespace moe_gate::attention::backward
