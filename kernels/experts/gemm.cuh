// The experts' grouped GEMMs on Hopper: one persistent kernel, with five kinds of warp, for every format of weights.
//
// A `Format` has:
//   kDtype                 of the activations and the result
//   kIsQuantized
//   kPairs                 whether a tiling may have clusters of two
//   kHasRowsOnM            whether the rows lie on wgmma's M and the weights on its N, which is the exception
//   kDepth                 the inputs in one step
//   kBlockBytes            of a block of weights in a step
//   kRowBytes              of a row of activations in a step
//   kMostRows              of a tile
//   kRegisters
//   WeightLoader<form>     the warp that fills the stages with weights, and
//   ActivationLoader<form> the two that fill them with activations
//   Mainloop<form>         a warpgroup's product, from the stages to its registers
//   Decoder                a warp's product in the decode kernels
//   prepare(pack)          eight activations in the form that the products take, as a `Ready`
#pragma once

#include "experts/consumer.cuh"
#include "experts/epilogue.cuh"
#include "experts/schedule.cuh"

namespace moe_gate::experts {

// Only the forms with long tiles need to move registers from one kind of warp to another.
template <int Count, Form kForm>
MOE_DEVICE void keep_registers() {
  constexpr bool kMoves = kForm == Form::kWide || kForm == Form::kWeightGradient;
  if constexpr (kMoves && Count < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
  if constexpr (kMoves && Count > 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <class Format, Form kForm>
__global__ void __launch_bounds__(kThreads<kForm>, 1) gemm_kernel(__grid_constant__ Params const params) {
  constexpr Registers kRegisters = Format::kRegisters;
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  bool paired = Format::kPairs && params.tiling.cluster > 1, starts_early = params.args.only_activations_are_new;
  bool waits_by_expert = kTakesProgress<Format> && params.args.awaited_tiles;
  if (warp == 0 && elect_one()) storage.initialize<Format, kForm>(params);
  if (threadIdx.x == 32) prefetch_map(params.weights);
  if (paired) cluster::arrive(), cluster::wait();
  if (starts_early) __threadfence();  // empties L1 of what an earlier call had at the routing's addresses
  else wait_for_previous_kernel();
  if (params.args.sort != Sort::kGiven) sort_slots(params.args, storage.extra<OwnSort>(params), kThreads<kForm>);
  __syncthreads();

  if (warp < 4) {
    keep_registers<kRegisters.producer, kForm>();
    if (warp == 0) {
      TileAnnouncer announcer(params, storage);
      if constexpr (kForm == Form::kWeightGradient) announcer.weight_gradient();
      else announcer.linear<Format>();
      if (waits_by_expert) wait_for_previous_kernel();  // The next launch waits for this one alone.
    } else if (warp == 1) {
      typename Format::template WeightLoader<kForm> loader(params, storage);
      for (Tiles tiles(storage); tiles.valid(); tiles.advance()) loader.load(tiles.work);
    } else {
      // No result is stored before its activations have come.
      if (starts_early && !waits_by_expert) wait_for_previous_kernel();
      typename Format::template ActivationLoader<kForm> loader(params, storage);
      for (Tiles tiles(storage); tiles.valid(); tiles.advance()) {
        if (waits_by_expert && tiles.work.expert_rows)
          params.args.progress->wait(tiles.work.expert, tiles.work.expert_rows, params.args.awaited_tiles);
        loader.load(tiles.work, tiles.slots());
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else if (warp < 4 + kMathWarps<kForm>) {
    keep_registers<kRegisters.math, kForm>();
    Consumer<Format, kForm> consumer(params, storage, warp / 4 - 1);
    for (Tiles tiles(storage); tiles.valid(); tiles.advance()) consumer.run(tiles.work);
    // The other CTA may still be releasing stages here. Only a releasing arrival is ordered after those releases.
    if (paired) cluster::arrive_releasing(), cluster::wait();
  } else {
    keep_registers<kRegisters.epilogue(), kForm>();
    TileEpilogue<Format, kForm>(params, storage).run();
  }
}

// Settles what every format shares, and launches. The format has filled in its tensor maps and the number of stagings.
template <class Format, Form kForm>
cudaError_t launch_gemm(Queue queue, Params& params) {
  constexpr int kSharedBytes = 227 * 1024;
  GemmArguments const& args = params.args;
  Tiling const& tiling = params.tiling;
  params.top_k = args.order ? args.top_k : 1;
  params.staging_bytes = tiling.rows * kPartOutputs * 2;
  int extra_bytes = args.epilogue == Epilogue::kGradient ? sizeof(SavedRows)
                    : args.sort != Sort::kGiven          ? sizeof(OwnSort)
                                                         : 0;
  int fixed_bytes = sizeof(Storage) + params.stagings * params.staging_bytes + extra_bytes;
  params.stage_bytes = kStageSteps<kForm> * (kBlocks<kForm> * Format::kBlockBytes + tiling.rows * Format::kRowBytes);
  for (params.stages = least(kMostStages, tiling.stages);; --params.stages) {
    if constexpr (Format::kIsQuantized) Format::size_scales(params, kStageSteps<kForm>);
    params.scales_start = fixed_bytes + params.stages * params.stage_bytes;
    if (params.scales_start + params.scale_stages * params.scale_bytes <= kSharedBytes) break;
  }

  int output_tiles = ceil_div(args.outputs, tiling.blocks * kBlock), cluster_rows = tiling.cluster * tiling.rows;
  int clusters = tiling.ctas / tiling.cluster;
  if constexpr (kForm == Form::kWeightGradient) {
    params.dense = {args.experts, output_tiles, ceil_div(args.inputs, cluster_rows)};
    clusters = StaticPersistentScheduler::ctas(params.dense, clusters);
  } else {
    int runs = ceil_div(output_tiles, tiling.run);
    params.ragged = {{nullptr, least(args.experts, args.rows), args.rows}, cluster_rows, runs, 1, {}};
    params.output_tiles = output_tiles;
    if (tiling.draws)
      params.ragged.tickets = {args.epilogue == Epilogue::kActivate ? &args.progress->up_tickets
                                                                    : &args.progress->down_tickets};
    clusters = RaggedScheduler::ctas(params.ragged, clusters);
  }
  int shared_bytes = params.scales_start + params.scale_stages * params.scale_bytes;
  Geometry geometry{dim3(clusters * tiling.cluster), kThreads<kForm>, shared_bytes, dim3(tiling.cluster)};
  return launch<gemm_kernel<Format, kForm>>(geometry, queue, params);
}

inline Params make_params(GemmArguments const& args, Tiling const& tiling) {
  Params params{{}, {}, args, tiling};
  params.is_plain_swiglu = args.activation == swiglu() && !(args.bias || args.down_bias || args.weigh_inputs);
  return params;
}

}  // namespace moe_gate::experts
