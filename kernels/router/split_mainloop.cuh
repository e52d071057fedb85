// One tile of logits over one slice of the hidden dimension: the GEMM of the split and tiled kernels.
//
// The operands are swapped. Experts fill wgmma's fixed 64 rows, a warpgroup to each block or two of 64, and tokens
// its columns, which come in fine steps.
#pragma once

#include "common/pipeline.cuh"
#include "common/wgmma.cuh"
#include "router/float32.cuh"
#include "router/token_loads.cuh"

namespace moe_gate {

using SplitRing = Ring<32>;

// A stage is a tile of the weight, [weight_rows, 64], followed by one of x, [tokens, 64]. With fewer than 64 weight
// rows left, wgmma reads on into whatever follows; that reaches only logits of experts that do not exist.
// A float32 weight is copied as if it were twice as wide, and so has two tiles.
template <Dtype kOperands, bool kFloat32Weight>
struct SplitMainloop {
  static constexpr int kWeightTiles = kFloat32Weight ? 2 : 1;

  CUtensorMap const& weight;
  CUtensorMap const& x;
  SplitRing& ring;
  char* buffers;
  int stages, weight_rows, stage_bytes;
  int copied_bytes;  // of a stage, whose last rows of tokens may be left as they are
  int first_expert, first_token;
  int first_step, steps;  // of 64 hidden elements
  Eviction x_eviction = Eviction::kNormal, weight_eviction = Eviction::kNormal;

  // By one thread.
  MOE_DEVICE void initialize(int math_warpgroups) const {
    prefetch_map(x), prefetch_map(weight);
    ring.initialize_first(stages, math_warpgroups);
    Barrier::publish();
  }

  // Over all slices. More than a megabyte or so would delay the first stage.
  static MOE_HOST_DEVICE constexpr int prefetched_steps(int experts) {
    return (1 << 20) / (experts * kWeightTiles * kTileRowBytes);
  }

  static cudaError_t encode(CUtensorMap& weight, CUtensorMap& x, Arguments const& args, int experts, int weight_rows,
                            int tile_tokens) {
    Matrix halves{args.weight, experts, kWeightTiles * args.hidden, kWeightTiles * args.weight_stride};
    MOE_TRY(encode_tiles(weight, halves, weight_rows));
    return encode_tiles(x, {args.x, args.tokens, args.hidden, args.x_stride}, tile_tokens);
  }

  // By `threads` threads. Pulls the weight's first steps into L2 while the TMA engine is still fetching its
  // descriptors, and shares them among the `tiles` tiles of tokens.
  MOE_DEVICE void prefetch_weight(Arguments const& args, int experts, int most_steps, int tile, int tiles,
                                  int threads) const {
    constexpr int kElementBytes = 2 * kWeightTiles;
    int rows = least(weight_rows, experts - first_expert);
    int64_t row_bytes = args.weight_stride * kElementBytes;
    MOE_NO_UNROLL
    for (int step = tile; step < least(steps, most_steps); step += tiles) {
      int at = weight_column(step, threadIdx.x % kWeightTiles) * 2;
      auto* first = static_cast<char const*>(args.weight) + first_expert * row_bytes + at;
      MOE_NO_UNROLL
      for (int row = threadIdx.x / kWeightTiles; row < rows; row += threads / kWeightTiles) {
        if (at < args.hidden * kElementBytes) prefetch_line(first + row * row_bytes);
      }
    }
  }

  // By one thread. It goes on from `at`, and returns its place for a further tile.
  MOE_DEVICE RuntimeCursor produce(RuntimeCursor at = {}, bool is_first_tile = true) const {
    MOE_NO_UNROLL
    for (int step = 0; step < steps; ++step, at.advance(stages)) {
      Barrier& full = is_first_tile && step < stages ? ring.full[step] : ring.acquire(at);
      char* buffer = buffers + at.stage() * stage_bytes;
      full.arrive_expecting(copied_bytes);
      load_tile(buffer + kWeightTiles * weight_bytes(), &x, first_token, (first_step + step) * kTileDepth, full,
                x_eviction);
      MOE_UNROLL
      for (int t = 0; t < kWeightTiles; ++t) {
        load_tile(buffer + t * weight_bytes(), &weight, first_expert, weight_column(step, t), full, weight_eviction);
      }
    }
    return at;
  }

  // A float32 weight is read by the lanes themselves. Half a warp then takes every other row, to avoid bank conflicts.
  static MOE_DEVICE int row_of_lane() {
    int group = threadIdx.x % 32 / 4;
    return kFloat32Weight ? group % 4 * 2 + group / 4 : group;
  }

  // By each math warpgroup, for a tile of `tokens`, which is one of Fewest, Fewest + Step, ... Most. Unless there are
  // no steps, it sets the first values of each block of `sums`. Value 4j + 2h + c of a thread is the block's expert 16
  // warp + 8h + `row_of_lane`, and token 8j + 2 (lane % 4) + c. It goes on from `at`, and returns the place of the last
  // stage, which it has not released.
  template <int Fewest, int Most = Fewest, int Step = 8, int Blocks, int Values>
  MOE_DEVICE RuntimeCursor consume(int tokens, int warpgroup, float (&sums)[Blocks][Values],
                                   RuntimeCursor at = {}) const {
    if constexpr (Fewest == Most) {
      return multiply<Most>(warpgroup, sums, at);
    } else {
      constexpr int kMiddle = (Fewest + Most) / (2 * Step) * Step;
      if (tokens <= kMiddle) return consume<Fewest, kMiddle, Step>(tokens, warpgroup, sums, at);
      return consume<kMiddle + Step, Most, Step>(tokens, warpgroup, sums, at);
    }
  }

 private:
  template <int Tokens, int Blocks, int Values>
  MOE_DEVICE RuntimeCursor multiply(int warpgroup, float (&all)[Blocks][Values], RuntimeCursor at) const {
    static_assert(Tokens <= 2 * Values && (Blocks == 1 || !kFloat32Weight));
    constexpr int kBlockBytes = 64 * kTileRowBytes;
    auto sums = [&](int block) -> auto& { return reinterpret_cast<float (&)[Tokens / 2]>(all[block]); };
    pin(sums(0)), pin(sums(Blocks - 1));

    RuntimeCursor previous;
    [[maybe_unused]] uint32_t terms[2][kTerms][4];  // one set is made while the tensor cores read the other
    MOE_NO_UNROLL
    for (int step = 0; step < steps; ++step, previous = at, at.advance(stages)) {
      char* buffer = buffers + at.stage() * stage_bytes;
      char* rows = buffer + warpgroup * Blocks * kBlockBytes;
      uint64_t a = tile_descriptor(rows), b = tile_descriptor(buffer + kWeightTiles * weight_bytes());
      auto release_previous = [&] {
        if (step > 0) ring.release<128>(previous);
      };
      ring.wait(at);
      if constexpr (kFloat32Weight) {
        MOE_UNROLL
        for (int k = 0; k < kTileDepth / 16; ++k) {
          multiply_terms(rows + k / 2 * weight_bytes(), k % 2, terms[k % 2], b + 2 * k, sums(0), step + k > 0);
          if (k == 0) release_previous();
        }
      } else {
        wgmma_fence();
        MOE_UNROLL
        for (int n = 0; n < Blocks * kTileDepth / 16; ++n) {
          int k = n / Blocks, block = n % Blocks;
          Wgmma<kOperands, Tokens>::issue(a + block * kBlockBytes / 16 + 2 * k, b + 2 * k, sums(block), step + k > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        release_previous();
      }
    }
    wgmma_wait<0>();
    pin(sums(0)), pin(sums(Blocks - 1));
    return previous;
  }

  // Adds the product with 16 of the 32 floats in each of the warpgroup's `rows`, and waits for the one before it.
  template <int Values>
  static MOE_DEVICE void multiply_terms(char const* rows, int half, uint32_t (&terms)[kTerms][4], uint64_t b,
                                        float (&sums)[Values], bool add) {
    int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + row_of_lane();
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      int chunk = (4 * half + i / 2 * 2 + lane % 4 / 2) ^ row % 8;
      float2 pair =
          *reinterpret_cast<float2 const*>(rows + (row + i % 2 * 8) * kTileRowBytes + chunk * 16 + lane % 2 * 8);
      TermPairs split(pair.x, pair.y);
      MOE_UNROLL
      for (int t = 0; t < kTerms; ++t) terms[t][i] = split.marked(t);
    }
    MOE_UNROLL
    for (int t = 0; t < kTerms; ++t) pin(terms[t]);
    wgmma_fence();
    MOE_UNROLL
    for (int t = 0; t < kTerms; ++t) Wgmma<kOperands, 2 * Values>::issue(terms[t], b, sums, add || t > 0);
    wgmma_commit();
    wgmma_wait<1>();
  }

  MOE_DEVICE int weight_column(int step, int tile) const {
    return ((first_step + step) * kWeightTiles + tile) * kTileDepth;
  }
  MOE_DEVICE int weight_bytes() const { return weight_rows * kTileRowBytes; }
};

}  // namespace moe_gate
