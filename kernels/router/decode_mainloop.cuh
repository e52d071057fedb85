// The GEMM of the decode kernel: one small tile of logits over one slice of the hidden dimension.
//
// The warps share the slice round robin, 64 elements at a time, and each stages its own operands. Nothing but the final
// sum makes one warp wait for another, and the first bytes arrive sooner than through the TMA engine.
#pragma once

#include <type_traits>

#include "common/barrier.cuh"
#include "common/mma.cuh"
#include "common/scheduler.cuh"
#include "router/float32.cuh"

namespace moe_gate {

constexpr int kDecodeWarps = 8;
constexpr unsigned kNegativeZero = 0x80000000u;

// Chosen by moe_gate/cuda/router/schedule.py. The shared memory is laid out by decode.py beside it.
struct DecodeSchedule {
  int tile_tokens, tile_experts;  // one of the kernel's `DecodeTiles`
  int splits;                     // slices of the hidden dimension
  int stages;                     // up to kMostDecodeStages, or by TMA as many as a `SplitRing` has
  int selectors;                  // CTAs
  int token_lines;                // of a stage: no more than the batch needs
  int stage_bytes, warp_bytes;    // kDecodeWarps times the second is a multiplier's shared memory
};

constexpr int kMostDecodeStages = 8;

// A word of all zeros means "not yet", so zero is written as -0.
MOE_DEVICE unsigned published(float x) { return x == 0.f ? kNegativeZero : __float_as_uint(x); }

MOE_DEVICE void publish(float* address, float x) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(published(x)) : "memory");
}

MOE_DEVICE void publish(float* address, float first, float second) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(published(first)),
               "r"(published(second))
               : "memory");
}

// Writes partial[token, split, expert], in rows of `Pitch` floats.
template <Dtype kOperands, bool kFloat32Weight, int AllExperts, int Pitch, int Tokens, int Experts>
class DecodeMultiplier {
  using Weight = std::conditional_t<kFloat32Weight, float, uint16_t>;
  static constexpr int kWeightLines = Experts * sizeof(Weight) / 2, kAcross = Experts / 8;
  static constexpr int kBlocks = Tokens / 16 * kAcross, kRound = 64 * kDecodeWarps;

  // A stage is lines of the experts, then for float32 of their second 32 elements, then of the tokens.
  // Odd lines have their chunks swapped, so that what two rows' lanes read together never shares a bank.
  using Line = uint4[8];
  using Sums = float4[kBlocks][32];  // in place of the stages; a block is 16 tokens by 8 experts

 public:
  static MOE_DEVICE void run(Arguments const& args, DecodeSchedule const& schedule, TileGrid const& grid, Tile tile,
                             float* partial, char* shared) {
    int lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    int lines = ceil_div(args.hidden, 64), first_token = tile.row * Tokens, first_expert = tile.column * Experts;
    int slice = 64 * (lines * tile.split / grid.splits), begin = slice + 64 * warp;
    int end = least(64 * (lines * (tile.split + 1) / grid.splits), args.hidden);
    Operand<uint16_t> x(args.x, args.x_stride, first_token, args.tokens);
    Operand<Weight> weight(args.weight, args.weight_stride, first_expert, AllExperts);
    auto stage_at = [&](int stage) {
      return reinterpret_cast<Line*>(shared + warp * schedule.warp_bytes + stage * schedule.stage_bytes);
    };
    auto sums_of = [&](int w) -> Sums& { return *reinterpret_cast<Sums*>(shared + w * schedule.warp_bytes); };

    auto fetch = [&](int index, int k) {
      if (Line* stage = stage_at(index); k < end) {
        weight.template fetch<Experts>(stage, k, end);
        if constexpr (kFloat32Weight) weight.template fetch<Experts>(stage + Experts, k + 32, end);
        x.template fetch<Tokens>(stage + kWeightLines, k, end);
      }
      // The wait takes only a constant, so after the last stage, empty groups stand for those that there are not.
      MOE_NO_UNROLL
      do asm volatile("cp.async.commit_group;" ::: "memory");
      while (++index >= schedule.stages && index < kMostDecodeStages);
    };
    // Pulls up to `limit` of the slice into L2, a row to a lane. L2 is coherent, so this is safe before the wait.
    auto prefetch = [&](auto const* matrix, int64_t stride, int first, int last, int limit) {
      if (int row = first + lane * kDecodeWarps + warp; row < last) {
        auto const* start = matrix + row * stride + slice;
        prefetch_bytes(start, int(sizeof(*start)) * least(end - slice, limit));
      }
    };
    // It pays while an earlier kernel still runs. When none does, more than 2 MB would delay the loads behind it.
    if (tile.row == 0) {
      int limit = (2 << 20) / (AllExperts * 64 * int(sizeof(Weight))) / grid.splits * 64;
      auto const* matrix = static_cast<Weight const*>(args.weight);
      prefetch(matrix, args.weight_stride, first_expert, least(first_expert + Experts, AllExperts), limit);
    }
    float4 sums[kBlocks] = {};
    wait_for_previous_kernel();

    int stages = schedule.stages;
    MOE_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage) fetch(stage, begin + stage * kRound);
    if (tile.column == 0 && slice + stages * kRound < end) {
      prefetch(static_cast<uint16_t const*>(args.x), args.x_stride, first_token,
               least(first_token + Tokens, args.tokens), INT_MAX);
    }
    MOE_NO_UNROLL
    for (int k = begin, stage = 0; k < end; k += kRound, stage = stage + 1 < stages ? stage + 1 : 0) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kMostDecodeStages - 1) : "memory");
      __syncwarp();
      multiply(stage_at(stage), schedule.token_lines, sums);
      __syncwarp();
      if (k + kRound < end) fetch(stage, k + stages * kRound);
    }

    MOE_UNROLL
    for (int block = 0; block < kBlocks; ++block) sums_of(warp)[block][lane] = sums[block];
    __syncthreads();
    // A lane has two neighbouring experts, of two tokens 8 apart.
    MOE_UNROLL
    for (int n = 0; n < ceil_div(kBlocks, kDecodeWarps); ++n) {
      unsigned block = n * kDecodeWarps + warp;
      if (block >= kBlocks) break;
      float4 sum = sums_of(0)[block][lane];
      MOE_UNROLL
      for (int w = 1; w < kDecodeWarps; ++w) {
        float4 term = sums_of(w)[block][lane];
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
    MOE_DEVICE void fetch(Line* rows, int k, int end) const {
      int lane = threadIdx.x % 32, at = k + lane % 8 * kPerChunk,
          bytes = at < end ? 16 : 0;  // the rest is filled with zeros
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
  static MOE_DEVICE void multiply(Line const* stage, int token_lines, float4 (&sums)[kBlocks]) {
    int row = threadIdx.x % 32 / 4;
    auto token = [&](int line) { return stage[kWeightLines + least(line, token_lines - 1)]; };
#pragma unroll(kBlocks > 8 ? 1 : 2)
    for (int half = 0; half < 2; ++half) {
      int chunk = (half ^ row % 2) * 4 + threadIdx.x % 4;
      MOE_UNROLL
      for (int across = 0; across < kAcross; ++across) {
        auto add = [&](uint4 experts) {
          MOE_UNROLL
          for (int down = 0; down < Tokens / 16; ++down) {
            uint4 upper = token(down * 16 + row)[chunk], lower = token(down * 16 + 8 + row)[chunk];
            mma<kOperands>(sums[down * kAcross + across], {upper.x, lower.x, upper.y, lower.y}, {experts.x, experts.y});
            mma<kOperands>(sums[down * kAcross + across], {upper.z, lower.z, upper.w, lower.w}, {experts.z, experts.w});
          }
        };
        if constexpr (kFloat32Weight) {
          auto const* line = reinterpret_cast<float4 const*>(stage[half * Experts + across * 8 + row]);
          float4 a = line[threadIdx.x % 4 * 2 + row % 2], b = line[threadIdx.x % 4 * 2 + 1 - row % 2];
          TermPairs pairs[] = {{a.x, a.y}, {a.z, a.w}, {b.x, b.y}, {b.z, b.w}};
          MOE_UNROLL
          for (int t = 0; t < kTerms; ++t) {
            add({pairs[0].marked(t), pairs[1].marked(t), pairs[2].marked(t), pairs[3].marked(t)});
          }
        } else {
          add(stage[across * 8 + row][chunk]);
        }
      }
    }
  }
};

}  // namespace moe_gate
