// Large batches on Hopper: the emitted CUTLASS GEMM, with tokens on M and experts on N, and our node as its epilogue.
//
// Only the device's pass of the compiler instantiates it, since the host's would spend a third of the build on its
// types. So the host fills `PersistentParams`, which the device's pass holds to the layout of the GEMM's own `Params`.
#pragma once

#include <cutlass/gemm/kernel/tile_scheduler_params.h>

#include <cute/layout.hpp>  // for its device constants, which both passes must declare

#include "common/scheduler.cuh"
#include "common/tma.cuh"
#include "router/scores.cuh"
#include "router/stats.cuh"
#include "router/terms.cuh"

#ifdef __CUDA_ARCH__
#include "router/persistent_gemm.cuh"
#endif

namespace moe_gate {

constexpr int kPersistentThreads = 384, kPersistentSharedBytes = 227 * 1024;
// The parts of a wide row stay in step only through a mainloop that is longer than its pipeline, which holds at most
// this much of the hidden dimension.
constexpr int kMostPartDepth = 384;

struct PersistentParams {
  struct Copy {
    CUtensorMap map;
    char static_layouts;
  };
  struct Mainloop {
    Copy x, weight;
    uint32_t stage_bytes, unused[2];
  };

  int mode;
  struct {
    int tokens, experts, depth, batch;
  } problem;
  Mainloop mainloop;
  Arguments epilogue;
  cutlass::KernelHardwareInfo card;
  cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90Params scheduler;
  void* workspace;
};

template <class Rule, class Tiling, class Emitted>
__global__ void __launch_bounds__(kPersistentThreads, 1)
    persistent_kernel(__grid_constant__ PersistentParams const params) {
#ifdef __CUDA_ARCH__
  using Gemm = GemmFor<Rule, Tiling, Emitted>;
  using Theirs = typename Gemm::Params;
  using Mainloop = typename Gemm::MainloopParams;
  using Ours = PersistentParams;
  static_assert(Gemm::MaxThreadsPerBlock == kPersistentThreads && Gemm::SharedStorageSize <= kPersistentSharedBytes);
  constexpr int kDepth = Gemm::DispatchPolicy::Stages * cute::size<2>(typename Gemm::TileShape{});
  static_assert(kDepth <= kMostPartDepth || cute::size<1>(typename Gemm::ClusterShape{}) == 1);
  static_assert(offsetof(Theirs, problem_shape) == offsetof(Ours, problem) &&
                offsetof(Theirs, mainloop) == offsetof(Ours, mainloop) &&
                offsetof(Theirs, epilogue) == offsetof(Ours, epilogue) &&
                offsetof(Theirs, scheduler) == offsetof(Ours, scheduler) && sizeof(Theirs) <= sizeof(Ours));
  static_assert(offsetof(Mainloop, tma_load_b) == offsetof(Ours::Mainloop, weight) &&
                offsetof(Mainloop, tma_transaction_bytes) == offsetof(Ours::Mainloop, stage_bytes));
  static_assert(cute::is_static_v<decltype(Mainloop::TMA_A::aux_params_.g_stride_)>);
  extern __shared__ __align__(1024) char shared[];
  Gemm{}(reinterpret_cast<Theirs const&>(params), shared);
#endif
}

// Each CTA of a multicast copies its share of the rows.
inline cudaError_t encode_operand(CUtensorMap& map, Matrix matrix, int tile_rows, int depth) {
  cuuint64_t shape[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
  cuuint64_t strides[] = {cuuint64_t(matrix.stride) * 2};
  cuuint32_t tile[] = {cuuint32_t(depth), cuuint32_t(tile_rows)};
  auto swizzle = depth == kTileDepth ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  return encode_map(map, matrix.data, shape, strides, tile, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, swizzle);
}

// `Tiling` is the node's, and also has kAcross, the tiles of tokens in a cluster, and kDepth, the hidden elements of a
// stage.
template <class Rule, class Tiling, class Emitted>
cudaError_t launch_persistent(Queue queue, Arguments const& args, Residency const& schedule) {
  constexpr int kAcross = Tiling::kAcross, kParts = Tiling::kParts, kDepth = Tiling::kDepth;
  if (kParts > 1 && args.hidden <= kMostPartDepth) return cudaErrorInvalidValue;
  Matrix x{args.x, args.tokens, args.hidden, args.x_stride};
  Matrix weight{args.weight, Rule::kExperts, args.hidden, args.weight_stride};
  if constexpr (Rule::kFloat32Weight) {
    int pitch = round_up(args.hidden, kTileDepth);
    auto const* matrix = static_cast<float const*>(args.weight);
    MOE_TRY(launch_terms(queue, {matrix, args.weight_stride, args.workspace, weight.rows, args.hidden, pitch, true}));
    weight = {args.workspace, weight.rows, kTerms * pitch, kTerms * pitch};
  }

  PersistentParams params{};
  params.problem = {args.tokens, weight.rows, weight.columns, 1};
  params.epilogue = args;
  params.mainloop.stage_bytes = (Tiling::kTokens + Tiling::kExperts) * kDepth * 2;
  MOE_TRY(encode_operand(params.mainloop.x.map, x, Tiling::kTokens / kParts, kDepth));
  MOE_TRY(encode_operand(params.mainloop.weight.map, weight, Tiling::kExperts / kAcross, kDepth));

  // Tiles come in whole clusters, and each leaves a record, even one that lies past the last token.
  using Scheduler = decltype(params.scheduler);
  auto order = kParts > 1 ? Scheduler::RasterOrderOptions::AlongM : Scheduler::RasterOrderOptions::AlongN;
  dim3 tiles(round_up(ceil_div(args.tokens, Tiling::kTokens), kAcross), kParts);
  cutlass::gemm::GemmCoord cluster{kAcross, kParts, 1};
  params.card = {queue.device, schedule.ctas, schedule.ctas / (kAcross * kParts)};
  params.scheduler.initialize(tiles, cluster, params.card, 1, order);
  dim3 ctas = Scheduler::get_grid_shape(tiles, cluster, params.card, 1, order);
  Geometry geometry{ctas, kPersistentThreads, kPersistentSharedBytes, {kAcross, kParts}};
  MOE_TRY((launch<persistent_kernel<Rule, Tiling, Emitted>>(geometry, queue, params)));
  return launch_totals<Rule>(queue, args, tiles.x * tiles.y);
}

}  // namespace moe_gate
