// The experts' grouped GEMMs on Hopper: one persistent kernel, with five kinds of warp. `Config` has kDtype.
#pragma once

#include "experts/bias_gradient.cuh"
#include "experts/epilogue.cuh"
#include "experts/mainloop.cuh"
#include "experts/producer.cuh"
#include "experts/schedule.cuh"

namespace moe_gate::experts {

template <Dtype kDtype, bool kOuter>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(__grid_constant__ Params const params) {
  constexpr int kProducerRegisters = 64, kMathRegisters = 160;  // the epilogue keeps the 128 that all start with
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  bool clustered = params.tiling.cluster > 1;
  if (warp == 0) storage.initialize(params);
  if (threadIdx.x == 32) prefetch_map(params.matrices);
  if (clustered) cluster::arrive(), cluster::wait();
  wait_for_previous_kernel();
  read_routing(params.args, storage);

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == 0) {
      TileAnnouncer announcer(params, storage);
      if constexpr (kOuter) announcer.outer();
      else announcer.linear();
    } else if (warp == 1) {
      load_matrices<kOuter>(params, storage);
    } else {
      gather_sources<kOuter>(params, storage);
    }
  } else if (warp < 4 + kMathWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters));
    Mainloop<kDtype> mainloop(params, storage, warp / 4 - 1);
    for (Tiles tiles(storage); tiles.valid(); tiles.advance()) {
      if constexpr (kOuter) mainloop.outer(tiles.work);
      else mainloop.linear(tiles.work);
    }
    if (clustered) cluster::arrive(), cluster::wait();  // The other CTA may still be releasing stages here.
  } else {
    TileEpilogue<kDtype> epilogue(params, storage);
    for (Tiles tiles(storage); tiles.valid(); tiles.advance()) {
      if constexpr (kOuter) epilogue.outer(tiles.work);
      else epilogue.linear(tiles.work, tiles.slots());
    }
  }
}

template <Dtype kDtype, bool kOuter>
cudaError_t launch_gemm(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  constexpr int kSharedBytes = 227 * 1024;
  Params params{{}, args, tiling};
  MOE_TRY(encode_matrices<kOuter>(params.matrices, args));
  params.top_k = args.order ? args.top_k : 1;
  int fixed_bytes = sizeof(Storage) + params.staging_bytes();
  params.stages = least(kMostStages, (kSharedBytes - fixed_bytes) / params.stage_bytes());
  int output_tiles = ceil_div(args.outputs, params.tile_outputs()), cluster_rows = tiling.cluster * tiling.rows;
  int clusters = tiling.ctas / tiling.cluster;
  if constexpr (kOuter) {
    params.dense = {args.experts, output_tiles, ceil_div(args.inputs, cluster_rows)};
    clusters = StaticPersistentScheduler::ctas(params.dense, clusters);
  } else {
    params.ragged = {{nullptr, args.experts, args.rows}, cluster_rows, output_tiles, 1, {}};
    clusters = RaggedScheduler::ctas(params.ragged, clusters);
  }
  int shared_bytes = fixed_bytes + params.stages * params.stage_bytes();
  Geometry geometry{dim3(clusters * tiling.cluster), kThreads, shared_bytes, dim3(tiling.cluster)};
  return launch<gemm_kernel<kDtype, kOuter>>(geometry, queue, params);
}

template <class Config>
cudaError_t launch_linear(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  return launch_gemm<Config::kDtype, false>(queue, args, tiling);
}

template <class Config>
cudaError_t launch_outer(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  return launch_gemm<Config::kDtype, true>(queue, args, tiling);
}

}  // namespace moe_gate::experts
