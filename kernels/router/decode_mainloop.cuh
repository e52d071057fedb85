// The GEMM of the decode kernel: one small tile of logits over one slice of the hidden dimension.
//
// The warps share the slice round robin, 64 elements at a time, and each stages its own operands. Nothing but the final
// sum makes one warp wait for another, and the first bytes arrive sooner than through the TMA engine. A lone warp takes
// some five cycles for each instruction, so the loops only advance addresses that were worked out once.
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

// What a multiplier has to do.
struct DecodeWork {
  Tile tile;
  int begin, end;  // its slice of the hidden dimension, which starts on a multiple of 64 and may be empty
  int prefetched;  // elements of the slice, in each row of the weight
  int splits;
  float* partial;  // [tokens, splits, pitch]
};

// Pulls `elements` of some rows into L2, a row to a lane.
template <class T>
MOE_DEVICE void prefetch_rows(void const* matrix, int64_t stride, int first, int last, int column, int elements) {
  int row = first + threadIdx.x % 32 * kDecodeWarps + threadIdx.x / 32;
  if (row < last && elements > 0)
    prefetch_bytes(static_cast<T const*>(matrix) + row * stride + column, elements * sizeof(T));
}

template <int Groups = 1>
MOE_DEVICE void commit_copies() {
  MOE_UNROLL
  for (int i = 0; i < Groups; ++i) asm volatile("cp.async.commit_group;" ::: "memory");
}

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
  static constexpr int kLine = 128;
  using Sums = float4[kBlocks][32];  // in place of the stages; a block is 16 tokens by 8 experts

 public:
  static MOE_DEVICE void run(Arguments const& args, DecodeSchedule const& schedule, DecodeWork const& work,
                             char* shared) {
    int lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    int first_token = work.tile.row * Tokens, first_expert = work.tile.column * Experts, begin = work.begin + 64 * warp;
    Operand<uint16_t> x(args.x, args.x_stride, first_token, args.tokens, begin);
    Operand<Weight> weight(args.weight, args.weight_stride, first_expert, AllExperts, begin);
    auto sums_of = [&](int w) -> Sums& { return *reinterpret_cast<Sums*>(shared + w * schedule.warp_bytes); };
    uint32_t first_stage = shared_address(sums_of(warp)),
             past_stages = first_stage + schedule.stages * schedule.stage_bytes;

    int unfetched = work.end - begin;
    auto fetch = [&](uint32_t stage) {
      if (unfetched > 0) {
        weight.template fetch<Experts>(stage, 0, unfetched);
        if constexpr (kFloat32Weight) weight.template fetch<Experts>(stage + Experts * kLine, 32, unfetched);
        x.template fetch<Tokens>(stage + kWeightLines * kLine, 0, unfetched);
        weight.next += kRound, x.next += kRound, unfetched -= kRound;
      }
      commit_copies();
      // The wait takes only a constant, so after the last stage, empty groups stand for those that there are not.
      if (stage + schedule.stage_bytes == past_stages) {
        int missing = kMostDecodeStages - schedule.stages;
        if (missing & 1) commit_copies();
        if (missing & 2) commit_copies<2>();
        if (missing & 4) commit_copies<4>();
      }
    };
    wait_for_previous_kernel();
    MOE_NO_UNROLL
    for (uint32_t stage = first_stage; stage < past_stages; stage += schedule.stage_bytes) fetch(stage);
    if (work.tile.column == 0 && work.begin + schedule.stages * kRound < work.end) {
      prefetch_rows<uint16_t>(args.x, args.x_stride, first_token, least(first_token + Tokens, args.tokens), work.begin,
                              work.end - work.begin);
    }

    float4 sums[kBlocks] = {};
    uint32_t stage = first_stage;
    MOE_NO_UNROLL
    for (int k = begin; k < work.end; k += kRound) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kMostDecodeStages - 1) : "memory");
      __syncwarp();
      multiply(stage, schedule.token_lines, sums);
      if (k + kRound >= work.end) break;
      __syncwarp();
      fetch(stage);
      stage = stage + schedule.stage_bytes < past_stages ? stage + schedule.stage_bytes : first_stage;
    }

    __syncwarp();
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
      float* target = work.partial + (token * work.splits + work.tile.split) * Pitch + expert;
      if (expert < Pitch && token < args.tokens) publish(target, sum.x, sum.y);
      if (expert < Pitch && token + 8 < args.tokens) publish(target + 8 * work.splits * Pitch, sum.z, sum.w);
    }
  }

 private:
  // Eight lanes copy one 128-byte line: half lines would halve what an SM can take in.
  // Rows that do not exist are left as they are, and reach only logits that nobody uses.
  template <class T>
  struct Operand {
    static constexpr int kPerChunk = 16 / sizeof(T), kSwap = sizeof(T) == 2 ? 4 : 1;
    T const* next;  // the lane's chunk of its first row
    int64_t stride;
    int rows_left;

    MOE_DEVICE Operand(void const* matrix, int64_t stride, int first, int rows, int column) : stride(stride) {
      first += threadIdx.x % 32 / 8;
      next = static_cast<T const*>(matrix) + first * stride + column + threadIdx.x % 8 * kPerChunk;
      rows_left = rows - first;
    }

    // From `skipped` elements past `next`. Only `left` of them exist, and the rest are zeros.
    template <int Rows>
    MOE_DEVICE void fetch(uint32_t lines, int skipped, int left) const {
      int lane = threadIdx.x % 32;
      uint32_t target = lines + lane / 8 * kLine + (lane % 8 ^ (lane / 8 % 2 * kSwap)) * 16;
      MOE_UNROLL
      for (int r = 0; r < Rows; r += 4) {
        if (r < rows_left)
          copy_pack(target + r * kLine, next + r * stride + skipped, skipped + lane % 8 * kPerChunk < left);
      }
    }
  };

  static MOE_DEVICE void copy_pack(uint32_t target, void const* source, bool exists) {
    asm volatile(
        "{ .reg .pred zeros; setp.eq.s32 zeros, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(
            target),
        "l"(source), "r"(int(exists))
        : "memory");
  }

  template <class Chunk = uint4>
  static MOE_DEVICE Chunk read(uint32_t stage, int line, int chunk) {
    return *static_cast<Chunk const*>(__cvta_shared_to_generic(stage + (line * kLine + chunk * 16)));
  }

  // The order of the hidden elements is free if both operands agree, so a thread's 16 bytes feed two steps.
  static MOE_DEVICE void multiply(uint32_t stage, int token_lines, float4 (&sums)[kBlocks]) {
    int row = threadIdx.x % 32 / 4;
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      int chunk = (half ^ row % 2) * 4 + threadIdx.x % 4;
      auto token = [&](int line) { return read(stage, kWeightLines + least(line, token_lines - 1), chunk); };
      MOE_UNROLL
      for (int across = 0; across < kAcross; ++across) {
        auto add = [&](uint4 experts) {
          MOE_UNROLL
          for (int down = 0; down < Tokens / 16; ++down) {
            uint4 upper = token(down * 16 + row), lower = token(down * 16 + 8 + row);
            mma<kOperands>(sums[down * kAcross + across], {upper.x, lower.x, upper.y, lower.y}, {experts.x, experts.y});
            mma<kOperands>(sums[down * kAcross + across], {upper.z, lower.z, upper.w, lower.w}, {experts.z, experts.w});
          }
        };
        if constexpr (kFloat32Weight) {
          int line = half * Experts + across * 8 + row, first = threadIdx.x % 4 * 2 + row % 2;
          float4 a = read<float4>(stage, line, first), b = read<float4>(stage, line, first ^ 1);
          TermPairs pairs[] = {{a.x, a.y}, {a.z, a.w}, {b.x, b.y}, {b.z, b.w}};
          MOE_UNROLL
          for (int t = 0; t < kTerms; ++t) {
            add({pairs[0].marked(t), pairs[1].marked(t), pairs[2].marked(t), pairs[3].marked(t)});
          }
        } else {
          add(read(stage, across * 8 + row, chunk));
        }
      }
    }
  }
};

}  // namespace moe_gate
