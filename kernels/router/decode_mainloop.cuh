// The GEMM of the decode kernel: one small tile of logits over one slice of the hidden dimension.
//
// The warps share the slice round robin, 64 elements at a time, and each stages its own operands. Nothing but the final sum
// makes one warp wait for another, and the first bytes arrive sooner than through the TMA engine.
#pragma once

#include <type_traits>

#include "common/barrier.cuh"
#include "common/mma.cuh"
#include "common/scheduler.cuh"
#include "router/float32.cuh"

namespace moe_gate {

constexpr int kDecodeWarps = 8;
constexpr unsigned kNegativeZero = 0x80000000u;

// Writes partial[token, split, expert], in rows of `Pitch` floats.
template <Dtype kOperands, bool kFloat32Weight, int AllExperts, int Pitch, int Tokens, int Experts>
class DecodeMultiplier {
  using Weight = std::conditional_t<kFloat32Weight, float, uint16_t>;
  static constexpr int kRows = Tokens + Experts * sizeof(Weight) / 2, kAcross = Experts / 8, kBlocks = Tokens / 16 * kAcross;
  static constexpr int kStages = 96 / kRows;  // 96 KB, so that two CTAs fit an SM
  static constexpr int kRound = 64 * kDecodeWarps;

  // Lines of 128 bytes: the tokens, then the experts, and for float32 their second 32 elements after that.
  // Odd rows have their chunks swapped, so that what two rows' lanes read together never shares a bank.
  using Stage = uint4[kRows][8];

 public:
  union Shared {
    Stage stages[kStages];
    float4 sums[kBlocks][32];  // a block is 16 tokens by 8 experts
  };

  static MOE_DEVICE void run(Arguments const& args, TileGrid const& grid, Tile tile, float* partial, Shared* warps) {
    int lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    int lines = ceil_div(args.hidden, 64), first_token = tile.row * Tokens, first_expert = tile.column * Experts;
    int slice = 64 * (lines * tile.split / grid.splits), begin = slice + 64 * warp;
    int end = least(64 * (lines * (tile.split + 1) / grid.splits), args.hidden);
    Operand<uint16_t> x(args.x, args.x_stride, first_token, args.tokens);
    Operand<Weight> weight(args.weight, args.weight_stride, first_expert, AllExperts);
    Shared& shared = warps[warp];

    auto fetch = [&](Stage& stage, int k) {
      if (k < end) {
        x.template fetch<Tokens>(stage, k, end);
        weight.template fetch<Experts>(stage + Tokens, k, end);
        if constexpr (kFloat32Weight) weight.template fetch<Experts>(stage + Tokens + Experts, k + 32, end);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    // Pulls the slice into L2, a row to a lane. L2 is coherent, so unlike a read this is safe before the wait.
    auto prefetch = [&](auto const* matrix, int64_t stride, int first, int last) {
      if (int row = first + lane * kDecodeWarps + warp; row < last) {
        auto const* start = matrix + row * stride + slice;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(int(sizeof(*start)) * (end - slice)));
      }
    };
    if (tile.row == 0) {
      auto const* matrix = static_cast<Weight const*>(args.weight);
      prefetch(matrix, args.weight_stride, first_expert, least(first_expert + Experts, AllExperts));
    }
    float4 sums[kBlocks] = {};
    wait_for_previous_kernel();

    MOE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) fetch(shared.stages[stage], begin + stage * kRound);
    if (tile.column == 0 && slice + kStages * kRound < end) {
      prefetch(static_cast<uint16_t const*>(args.x), args.x_stride, first_token, least(first_token + Tokens, args.tokens));
    }
    MOE_NO_UNROLL
    for (int k = begin, stage = 0; k < end; k += kRound, stage = stage + 1 < kStages ? stage + 1 : 0) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      __syncwarp();
      multiply(shared.stages[stage], sums);
      __syncwarp();
      fetch(shared.stages[stage], k + kStages * kRound);
    }

    MOE_UNROLL
    for (int block = 0; block < kBlocks; ++block) shared.sums[block][lane] = sums[block];
    __syncthreads();
    // A lane has two neighbouring experts, of two tokens 8 apart.
    MOE_UNROLL
    for (int n = 0; n < ceil_div(kBlocks, kDecodeWarps); ++n) {
      unsigned block = n * kDecodeWarps + warp;
      if (block >= kBlocks) break;
      float4 sum = warps[0].sums[block][lane];
      MOE_UNROLL
      for (int w = 1; w < kDecodeWarps; ++w) {
        float4 term = warps[w].sums[block][lane];
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
      int token = first_token + block / kAcross * 16 + lane / 4,
          expert = first_expert + block % kAcross * 8 + lane % 4 * 2;
      float* target = partial + (token * grid.splits.value + tile.split) * Pitch + expert;
      if (expert < Pitch && token < args.tokens) publish(target, sum.x, sum.y);
      if (expert < Pitch && token + 8 < args.tokens) publish(target + 8 * grid.splits.value * Pitch, sum.z, sum.w);
    }
  }

 private:
  // Eight lanes copy one 128-byte line: half lines would halve what an SM can take in.
  // Rows that do not exist are left as they are, and reach only logits that nobody uses.
  template <class T>
  struct Operand {
    static constexpr int kPerChunk = 16 / sizeof(T), kSwap = sizeof(T) == 2 ? 4 : 1;
    T const* row;
    int64_t stride;
    int rows_left;

    MOE_DEVICE Operand(void const* matrix, int64_t stride, int first, int rows) : stride(stride) {
      first += threadIdx.x % 32 / 8;
      row = static_cast<T const*>(matrix) + first * stride;
      rows_left = rows - first;
    }

    template <int Rows>
    MOE_DEVICE void fetch(uint4 (*rows)[8], int k, int end) const {
      int lane = threadIdx.x % 32, at = k + lane % 8 * kPerChunk, bytes = at < end ? 16 : 0;  // the rest is filled with zeros
      uint32_t target = shared_address(&rows[lane / 8][lane % 8 ^ (lane / 8 % 2 * kSwap)]);
      MOE_UNROLL
      for (int r = 0; r < Rows; r += 4) {
        if (r >= rows_left) continue;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target + r * 128),
                     "l"(row + r * stride + (bytes ? at : 0)), "r"(bytes)
                     : "memory");
      }
    }
  };

  // The order of the hidden elements is free if both operands agree, so a thread's 16 bytes feed two steps.
  static MOE_DEVICE void multiply(Stage const& stage, float4 (&sums)[kBlocks]) {
    int row = threadIdx.x % 32 / 4;
#pragma unroll(kBlocks > 8 ? 1 : 2)
    for (int half = 0; half < 2; ++half) {
      int chunk = (half ^ row % 2) * 4 + threadIdx.x % 4;
      MOE_UNROLL
      for (int across = 0; across < kAcross; ++across) {
        auto add = [&](uint4 experts) {
          MOE_UNROLL
          for (int down = 0; down < Tokens / 16; ++down) {
            uint4 upper = stage[down * 16 + row][chunk], lower = stage[down * 16 + 8 + row][chunk];
            mma<kOperands>(sums[down * kAcross + across], {upper.x, lower.x, upper.y, lower.y}, {experts.x, experts.y});
            mma<kOperands>(sums[down * kAcross + across], {upper.z, lower.z, upper.w, lower.w}, {experts.z, experts.w});
          }
        };
        if constexpr (kFloat32Weight) {
          auto const* line = reinterpret_cast<float4 const*>(stage[Tokens + half * Experts + across * 8 + row]);
          float4 a = line[threadIdx.x % 4 * 2 + row % 2], b = line[threadIdx.x % 4 * 2 + 1 - row % 2];
          TermPairs pairs[] = {{a.x, a.y}, {a.z, a.w}, {b.x, b.y}, {b.z, b.w}};
          MOE_UNROLL
          for (int t = 0; t < kTerms; ++t) {
            add({pairs[0].marked(t), pairs[1].marked(t), pairs[2].marked(t), pairs[3].marked(t)});
          }
        } else {
          add(stage[Tokens + across * 8 + row][chunk]);
        }
      }
    }
  }

  // A word of all zeros means "not yet", so zero is written as -0.
  static MOE_DEVICE void publish(float* address, float first, float second) {
    auto word = [](float x) { return x == 0.f ? kNegativeZero : __float_as_uint(x); };
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(word(first)), "r"(word(second))
                 : "memory");
  }
};

}  // namespace moe_gate
