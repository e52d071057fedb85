// The GEMM of the tiled kernel. It leaves float32 partial logits in a workspace, and knows nothing of the rule.
//
// A tile is 128 experts, some tokens and a slice of the hidden dimension. No cluster binds the CTAs, and the tokens
// come in steps of 8, so nearly any batch fills every SM. As in the split kernel, the last tile of experts is moved
// back to end with the weight. Two CTAs then store the same bits for the experts that they share.
//
// Where one wave of tiles covers the batch, a CTA's two warpgroups share its tile. With more waves they play ping-pong:
// each takes whole tiles, and stores one while the other warpgroup multiplies the next.
#pragma once

#include "common/ping_pong.cuh"
#include "router/split_mainloop.cuh"
#include "router/wide_wgmma.cuh"

namespace moe_gate {

constexpr int kTiledExperts = 128, kTiledMathThreads = 256;

// Chosen by moe_gate/cuda/router/schedule.py.
struct TiledSchedule {
  int tile_tokens;  // a multiple of 8, from 32 to 256; with more tiles than `ctas`, from 128 to 200
  int splits;       // slices of the hidden dimension
  int stages;
  int ctas;       // at most; one to each SM
  int team;       // a CTA of the second kernel routes each token, if the call allows
  int records;    // the most CTAs of that kernel in training, each of which may leave a record
  int rows;       // tiles of tokens
  int full_rows;  // Under ping-pong, the later ones have 8 tokens less, and load 8 that they ignore.
};

// The workspace is [tokens, splits, pitch], and each row is whole lines of the cache.
constexpr int tiled_pitch(int experts) { return round_up(experts, 32); }

struct TiledParams {
  CUtensorMap weight, x;
  TiledSchedule schedule;
  Divisor inner, outer;  // the sides of a slice's grid of tiles, whose rows are tokens and whose columns are experts
  bool rows_are_inner;
  int tiles;
  int steps, longer_slices;  // of a slice; the first few have one more
  int prefetched_steps;
  Eviction eviction;  // of the tokens; and of the weight, if no later wave needs it
  Arguments args;
};

// Shared memory is the ring, and from 1024 bytes on the stages. Two warpgroups multiply, and one more warp loads.
template <Dtype kOperands, int Experts, int FewestTokens, int MostTokens, bool kPingPong>
struct TiledGemm {
  using Mainloop = SplitMainloop<kOperands, false>;

  struct Tile {
    Mainloop mainloop;
    int row, slice;
    int width, tokens;  // to multiply, and to store: the tile of the batch's first tokens may have fewer
  };

  TiledParams const& params;
  char* shared;

  MOE_DEVICE void run() const {
    int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    if (warp >= kTiledMathThreads / 32) {
      if (kPingPong) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (warp == kTiledMathThreads / 32) produce();
    } else {
      if (kPingPong) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      consume(warp / 4);
    }
  }

 private:
  // The order is by slices, and tokens are taken from the end. An idle card gives each GPC consecutive CTAs, which thus
  // share most of their operands. What several SMs of a GPC want at once is read from L2 only once.
  MOE_DEVICE Tile tile_at(int index) const {
    int line = index / params.inner, slice = line / params.outer, size = params.schedule.tile_tokens;
    int inner = index - line * params.inner.value, outer = line - slice * params.outer.value;
    int row = params.rows_are_inner ? inner : outer, column = params.rows_are_inner ? outer : inner;
    int shortened = kPingPong ? row - params.schedule.full_rows : -1, width = shortened < 0 ? size : size - 8;
    int end = params.args.tokens - row * size + 8 * most(0, shortened), first_token = most(0, end - width);
    Mainloop mainloop{params.weight,
                      params.x,
                      *reinterpret_cast<SplitRing*>(shared),
                      shared + 1024,
                      params.schedule.stages,
                      kTiledExperts,
                      (kTiledExperts + size) * kTileRowBytes,
                      (kTiledExperts + least(size, params.args.tokens)) * kTileRowBytes,
                      least(column * kTiledExperts, round_up(Experts, 4) - kTiledExperts),
                      first_token,
                      slice * params.steps + least(slice, params.longer_slices),
                      params.steps + (slice < params.longer_slices),
                      params.eviction,
                      kPingPong ? Eviction::kNormal : params.eviction};
    return {mainloop, row, slice, width, end - first_token};
  }

  MOE_DEVICE void produce() const {
    if (elect_one()) tile_at(blockIdx.x).mainloop.initialize(kPingPong ? 1 : 2);
    __syncwarp();
    arrive_threads<1>(kTiledMathThreads + 32);
    wait_for_previous_kernel();
    if (!elect_one()) return;
    RuntimeCursor at;
    MOE_NO_UNROLL
    for (int index = blockIdx.x; index < params.tiles; index += gridDim.x)
      at = tile_at(index).mainloop.produce(at, index == blockIdx.x);
  }

  MOE_DEVICE void consume(int warpgroup) const {
    Tile first = tile_at(blockIdx.x);
    first.mainloop.prefetch_weight(params.args, Experts, params.prefetched_steps, first.row, params.schedule.rows,
                                   kTiledMathThreads);
    sync_threads<1>(kTiledMathThreads + 32);
    wait_for_previous_kernel();
    if constexpr (kPingPong) {
      take_turns(warpgroup);
    } else {
      float sums[1][MostTokens / 2];
      first.mainloop.template consume<FewestTokens, MostTokens>(params.schedule.tile_tokens, warpgroup, sums);
      store(first, warpgroup, sums[0]);
    }
  }

  MOE_DEVICE void take_turns(int warpgroup) const {
    PingPong<2, 2> turns(warpgroup);
    RuntimeCursor at;
    MOE_NO_UNROLL
    for (int index = blockIdx.x + warpgroup * gridDim.x; index < params.tiles; index += 2 * gridDim.x) {
      // Skip the stages of the other warpgroup's tile.
      int their_steps = index < gridDim.x ? 0 : tile_at(index - gridDim.x).mainloop.steps;
      MOE_NO_UNROLL
      for (int step = 0; step < their_steps; ++step) at.advance(params.schedule.stages);
      float sums[2][MostTokens / 2];
      Tile tile = tile_at(index);
      turns.await_turn();
      at = tile.mainloop.template consume<FewestTokens, MostTokens>(tile.width, 0, sums, at);
      turns.end_turn();
      tile.mainloop.ring.template release<128>(at);
      at.advance(params.schedule.stages);
      store(tile, 0, sums[0]), store(tile, 1, sums[1]);
    }
  }

  // One `block` of 64 experts. Eight lanes fill a sector.
  MOE_DEVICE void store(Tile const& tile, int block, float const (&sums)[MostTokens / 2]) const {
    constexpr int kPitch = tiled_pitch(Experts);
    int token = threadIdx.x % 4 * 2, stride = params.schedule.splits * kPitch;
    int expert = tile.mainloop.first_expert + 64 * block + threadIdx.x / 32 % 4 * 16 + Mainloop::row_of_lane();
    float* row = static_cast<float*>(params.args.workspace) + int64_t(tile.mainloop.first_token + token) * stride +
                 (tile.slice * kPitch + expert);
    MOE_UNROLL
    for (int j = 0; j < MostTokens / 8; ++j, row += 8 * stride) {
      if (j % 2 == 0 && 8 * j >= tile.tokens) break;
      if (8 * j + token < tile.tokens) row[0] = sums[4 * j], row[8] = sums[4 * j + 2];
      if (8 * j + token + 1 < tile.tokens) row[stride] = sums[4 * j + 1], row[stride + 8] = sums[4 * j + 3];
    }
  }
};

template <Dtype kOperands, int Experts, int FewestTokens, int MostTokens, bool kPingPong = false>
__global__ void __maxnreg__(kPingPong ? 168 : MostTokens / 2 + 32)
    tiled_gemm_kernel(__grid_constant__ TiledParams const params) {
#ifdef __CUDA_ARCH__  // or the host's pass would instantiate the whole kernel too
  extern __shared__ __align__(1024) char shared[];
  TiledGemm<kOperands, Experts, FewestTokens, MostTokens, kPingPong>{params, shared}.run();
#endif
}

// CTAs that start while the previous kernel runs go to whichever SM comes free, and so lose the order of `tile_at`.
// That makes a large batch take up to a fifth longer. So it waits for an idle card, which costs under a microsecond.
template <auto Kernel, Carveout kCarveout = Carveout::kDefault>
cudaError_t launch_tiles(Geometry const& geometry, Queue queue, TiledParams params) {
  if (!outgrows_cache(params.args.tokens, params.args.hidden))
    return launch<Kernel, kCarveout>(geometry, queue, params);
  MOE_TRY((prepare<Kernel, kCarveout>(queue.device)));
  void* arguments[] = {&params};
  return cudaLaunchKernel(Kernel, geometry.ctas, geometry.threads, arguments, geometry.shared_bytes, queue.stream);
}

template <Dtype kOperands, int Experts>
cudaError_t launch_tiled_gemm(Queue queue, Arguments const& args, TiledSchedule const& schedule) {
  static_assert(Experts >= kTiledExperts);
  using Mainloop = SplitMainloop<kOperands, false>;
  int rows = schedule.rows, columns = ceil_div(Experts, kTiledExperts), steps = ceil_div(args.hidden, kTileDepth);
  // For a small batch the weight matters most, since it comes from memory. Each part of it then goes to a single GPC.
  bool down = rows <= columns * schedule.splits;
  TiledParams params{{}, {}, schedule, down ? rows : columns, down ? columns : rows, down};
  params.tiles = rows * columns * schedule.splits;
  params.steps = steps / schedule.splits, params.longer_slices = steps % schedule.splits;
  params.prefetched_steps = Mainloop::prefetched_steps(Experts) / schedule.splits;
  params.eviction = token_eviction(args.tokens, args.hidden, columns);
  params.args = args;
  MOE_TRY(Mainloop::encode(params.weight, params.x, args, Experts, kTiledExperts,
                           least(schedule.tile_tokens, args.tokens)));

  // Under ping-pong the loader gives its registers away, which only a whole warpgroup can do.
  bool ping_pong = params.tiles > schedule.ctas;
  Geometry geometry{least(params.tiles, schedule.ctas), kTiledMathThreads + (ping_pong ? 128 : 32),
                    1024 + schedule.stages * (kTiledExperts + schedule.tile_tokens) * kTileRowBytes};
  if (ping_pong) {
    if (schedule.tile_tokens < 128 || schedule.tile_tokens > 200) return cudaErrorInvalidValue;
    return launch_tiles<tiled_gemm_kernel<kOperands, Experts, 128, 200, true>>(geometry, queue, params);
  }
  // Small tiles leave room for the next kernel's first CTAs, which can then set up early.
  if (schedule.tile_tokens <= 128)
    return launch_tiles<tiled_gemm_kernel<kOperands, Experts, 32, 128>, Carveout::kLargest>(geometry, queue, params);
  return launch_tiles<tiled_gemm_kernel<kOperands, Experts, 136, 256>>(geometry, queue, params);
}

}  // namespace moe_gate
