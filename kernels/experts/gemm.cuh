// The experts' grouped GEMMs on Hopper: one persistent kernel, with five kinds of warp. `Config` has kDtype.
#pragma once

#include "experts/bias_gradient.cuh"
#include "experts/epilogue.cuh"
#include "experts/mainloop.cuh"
#include "experts/producer.cuh"
#include "experts/schedule.cuh"

namespace moe_gate::experts {

template <Dtype kDtype, Form kForm>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(__grid_constant__ Params const params) {
  constexpr bool kMovesRegisters = kForm != Form::kNarrow;
  constexpr int kProducerRegisters = 64, kMathRegisters = 160;  // The epilogue keeps its 128.
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  bool paired = params.tiling.cluster > 1;
  if (warp == 0 && elect_one()) storage.initialize(params, kParts<kForm>);
  if (threadIdx.x == 32) prefetch_map(params.matrices);
  if (paired) cluster::arrive(), cluster::wait();
  if (params.starts_early()) __threadfence();  // empties L1 of what an earlier call had at the ids' addresses
  else wait_for_previous_kernel();
  if (params.args.ids) sort_few_slots(params.args, storage.extra<FewSlots>(params));
  __syncthreads();

  if (warp < 4) {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == 0) {
      TileAnnouncer announcer(params, storage);
      if constexpr (kForm == Form::kOuter) announcer.outer();
      else announcer.linear();
    } else if (warp == 1) {
      MatrixLoader<kForm> loader(params, storage);
      for (Tiles tiles(storage); tiles.valid(); tiles.advance()) loader.load(tiles.work);
    } else {
      if (params.starts_early()) wait_for_previous_kernel();  // No result is stored before its sources have come.
      SourceLoader<kForm> loader(params, storage);
      for (Tiles tiles(storage); tiles.valid(); tiles.advance()) loader.load(tiles.work, tiles.slots());
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else if (warp < 4 + kMathWarps) {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters));
    Mainloop<kDtype, kForm> mainloop(params, storage, warp / 4 - 1);
    for (Tiles tiles(storage); tiles.valid(); tiles.advance()) mainloop.run(tiles.work);
    if (paired) cluster::arrive(), cluster::wait();  // The other CTA may still be releasing stages here.
  } else {
    TileEpilogue<kDtype, kForm>(params, storage).run();
  }
}

template <Dtype kDtype, Form kForm>
cudaError_t launch_gemm(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  constexpr int kSharedBytes = 227 * 1024, kOutputs = kBlocks<kForm> * kBlock;
  Params params{{}, {}, args, tiling};
  MOE_TRY(encode_matrices<kForm>(params.matrices, args));
  params.copies_sources = kForm == Form::kWide && !args.order;
  if (params.copies_sources)
    MOE_TRY(encode_tiles(params.sources, {args.sources, args.rows, args.inputs, args.inputs}, tiling.rows));
  params.top_k = args.order ? args.top_k : 1;
  params.is_plain_swiglu = args.activation == swiglu() && !(args.bias || args.down_bias || args.weigh_inputs);
  // Only the light epilogues empty the staging quickly enough to do with one.
  bool is_gradient = args.epilogue == Epilogue::kGradient;
  bool is_light = args.epilogue == Epilogue::kStore || (params.is_plain_swiglu && !is_gradient);
  params.stagings = is_light || kForm == Form::kNarrow ? 1 : 2;
  params.staging_bytes = tiling.rows * kPartOutputs * 2;
  int extra_bytes = is_gradient ? sizeof(SavedRows) : args.ids ? sizeof(FewSlots) : 0;
  int fixed_bytes = sizeof(Storage) + params.stagings * params.staging_bytes + extra_bytes;
  params.stage_bytes = (kOutputs + tiling.rows) * kTileRowBytes;
  params.stages = least(least(kMostStages, tiling.stages), (kSharedBytes - fixed_bytes) / params.stage_bytes);

  int output_tiles = ceil_div(args.outputs, tiling.blocks * kBlock), cluster_rows = tiling.cluster * tiling.rows;
  int clusters = tiling.ctas / tiling.cluster;
  if constexpr (kForm == Form::kOuter) {
    params.dense = {args.experts, output_tiles, ceil_div(args.inputs, cluster_rows)};
    clusters = StaticPersistentScheduler::ctas(params.dense, clusters);
  } else {
    params.ragged = {{nullptr, least(args.experts, args.rows), args.rows}, cluster_rows, output_tiles, 1, {}};
    clusters = RaggedScheduler::ctas(params.ragged, clusters);
  }
  int shared_bytes = fixed_bytes + params.stages * params.stage_bytes;
  Geometry geometry{dim3(clusters * tiling.cluster), kThreads, shared_bytes, dim3(tiling.cluster)};
  return launch<gemm_kernel<kDtype, kForm>>(geometry, queue, params);
}

template <class Config>
cudaError_t launch_linear(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  if (tiling.blocks <= kBlocks<Form::kNarrow>) return launch_gemm<Config::kDtype, Form::kNarrow>(queue, args, tiling);
  return launch_gemm<Config::kDtype, Form::kWide>(queue, args, tiling);
}

template <class Config>
cudaError_t launch_outer(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  return launch_gemm<Config::kDtype, Form::kOuter>(queue, args, tiling);
}

}  // namespace moe_gate::experts
