// The GEMM of the tiled kernel. It leaves float32 partial logits in a workspace, and knows nothing of the rule.
//
// A CTA takes tiles of 128 experts in turn, each for some tokens and a slice of the hidden dimension. No cluster binds
// them, and the tokens come in steps of 8, so nearly any batch fills every SM. As in the split kernel, the last tile of
// experts is moved back to end with the weight. Two CTAs then store the same bits for the experts that they share.
#pragma once

#include "router/split_mainloop.cuh"
#include "router/wide_wgmma.cuh"

namespace moe_gate {

constexpr int kTiledExperts = 128, kTiledMathThreads = 256;

// Chosen by moe_gate/cuda/router/schedule.py.
struct TiledSchedule {
  int tile_tokens;  // a multiple of 8, from 32 to 256
  int splits;       // slices of the hidden dimension
  int stages;
  int ctas;     // at most; one to each SM
  int team;     // a CTA of the second kernel routes each token, if the call allows
  int records;  // the most CTAs of that kernel in training, each of which may leave a record
};

// The workspace is [tokens, splits, pitch], and each row is whole lines of the cache.
constexpr int tiled_pitch(int experts) { return round_up(experts, 32); }

struct TiledParams {
  CUtensorMap weight, x;
  TiledSchedule schedule;
  Divisor band;  // tiles of tokens that consecutive CTAs take, before the next tile of the weight
  Divisor columns, splits;
  int rows, tiles;
  int steps, longer_slices;  // of a slice; the first few have one more
  int prefetched_steps;
  Eviction eviction;
  Arguments args;
};

// Shared memory is the ring, and from 1024 bytes on the stages. Two warpgroups multiply, and one more warp loads.
template <Dtype kOperands, int Experts, int FewestTokens, int MostTokens>
struct TiledGemm {
  using Mainloop = SplitMainloop<kOperands, false>;

  struct Tile {
    Mainloop mainloop;
    int row, slice, tokens;  // The tile of the batch's first tokens may have fewer to store.
  };

  TiledParams const& params;
  char* shared;

  MOE_DEVICE void run() const {
    int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    if (warp == kTiledMathThreads / 32) produce();
    else consume(warp / 4);
  }

 private:
  // The order is by bands, slices, tiles of experts, and the band's tiles of tokens. Tokens are taken from the end.
  MOE_DEVICE Tile tile_at(int index) const {
    int stack = index / params.band, line = stack / params.columns, band = line / params.splits;
    int column = stack - line * params.columns.value, slice = line - band * params.splits.value;
    int row = index + (band - stack) * params.band.value, size = params.schedule.tile_tokens;
    auto [first_token, end] = TokenTile::from_end(row, size, params.args.tokens);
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
                      params.eviction};
    return {mainloop, row, slice, end - first_token};
  }

  MOE_DEVICE void produce() const {
    if (elect_one()) tile_at(blockIdx.x).mainloop.initialize(2);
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
    first.mainloop.prefetch_weight(params.args, Experts, params.prefetched_steps, first.row, params.rows,
                                   kTiledMathThreads);
    sync_threads<1>(kTiledMathThreads + 32);
    wait_for_previous_kernel();
    RuntimeCursor at;
    MOE_NO_UNROLL
    for (int index = blockIdx.x; index < params.tiles; index += gridDim.x, at.advance(params.schedule.stages)) {
      float sums[1][MostTokens / 2];
      Tile tile = tile_at(index);
      at = tile.mainloop.template consume<FewestTokens, MostTokens>(params.schedule.tile_tokens, warpgroup, sums, at);
      tile.mainloop.ring.template release<128>(at);
      store(tile, sums[0]);
    }
  }

  // Eight lanes fill a sector.
  MOE_DEVICE void store(Tile const& tile, float const (&sums)[MostTokens / 2]) const {
    constexpr int kPitch = tiled_pitch(Experts);
    int token = threadIdx.x % 4 * 2, stride = params.splits.value * kPitch;
    int expert = tile.mainloop.first_expert + threadIdx.x / 32 * 16 + Mainloop::row_of_lane();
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

template <Dtype kOperands, int Experts, int FewestTokens, int MostTokens>
__global__ void __maxnreg__(MostTokens / 2 + 32) tiled_gemm_kernel(__grid_constant__ TiledParams const params) {
#ifdef __CUDA_ARCH__  // or the host's pass would instantiate the whole kernel too
  extern __shared__ __align__(1024) char shared[];
  TiledGemm<kOperands, Experts, FewestTokens, MostTokens>{params, shared}.run();
#endif
}

template <Dtype kOperands, int Experts>
cudaError_t launch_tiled_gemm(Queue queue, Arguments const& args, TiledSchedule const& schedule) {
  static_assert(Experts >= kTiledExperts);
  using Mainloop = SplitMainloop<kOperands, false>;
  int columns = ceil_div(Experts, kTiledExperts), steps = ceil_div(args.hidden, kTileDepth);
  // Consecutive CTAs run along the shorter side of the grid. Along the other, a small batch takes a tenth longer.
  int rows = ceil_div(args.tokens, schedule.tile_tokens), band = rows <= columns * schedule.splits ? rows : 1;
  TiledParams params{{}, {}, schedule, band, columns, schedule.splits, rows, rows * columns * schedule.splits};
  params.steps = steps / schedule.splits, params.longer_slices = steps % schedule.splits;
  params.prefetched_steps = Mainloop::prefetched_steps(Experts) / schedule.splits;
  params.eviction = token_eviction(args.tokens, args.hidden, columns);
  params.args = args;
  MOE_TRY(Mainloop::encode(params.weight, params.x, args, Experts, kTiledExperts,
                           least(schedule.tile_tokens, args.tokens)));

  Geometry geometry{least(params.tiles, schedule.ctas), kTiledMathThreads + 32,
                    1024 + schedule.stages * (kTiledExperts + schedule.tile_tokens) * kTileRowBytes};
  // Small tiles leave registers for the next kernel's first CTAs, which can then set up early.
  if (schedule.tile_tokens <= 128)
    return launch<tiled_gemm_kernel<kOperands, Experts, 32, 128>>(geometry, queue, params);
  return launch<tiled_gemm_kernel<kOperands, Experts, 136, 256>>(geometry, queue, params);
}

}  // namespace moe_gate
