// The GEMM of the decode kernel: one small tile of logits over one slice of the hidden dimension.
//
// Nothing is read twice, so the operands skip shared memory. The warps take turns along the slice, 32 elements each.
#pragma once

#include "common/scheduler.cuh"
#include "router/arguments.cuh"

namespace moe_gate {

constexpr int kDecodeWarps = 8;
constexpr unsigned kNegativeZero = 0x80000000u;

// Writes partial[token, split, expert], in rows of `Pitch` floats.
template <Dtype kOperands, int AllExperts, int Pitch, int Tokens, int Experts>
struct DecodeMultiplier {
  static constexpr int kTokenRows = Tokens / 8, kExpertRows = Experts / 8;  // that a thread loads from, 8 apart
  static constexpr int kRows = kTokenRows + kExpertRows, kBlocks = Tokens / 16 * kExpertRows;
  static constexpr int kInFlight = least(8, (96 - 4 * kBlocks) / (4 * kRows));  // turns, as registers allow
  static constexpr int kRound = 32 * kDecodeWarps;                              // hidden elements

  struct Shared {
    float4 sums[kDecodeWarps][kBlocks][32];
  };

  static MOE_DEVICE void run(Arguments const& args, TileGrid const& grid, Tile tile, float* partial, Shared& shared) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int lines = ceil_div(args.hidden, 64);
    int begin = 64 * (lines * tile.split / grid.splits);
    int end = least(64 * (lines * (tile.split + 1) / grid.splits), args.hidden);
    int token = tile.row * Tokens + lane / 4, expert = tile.column * Experts + lane / 4;
    auto const* x = static_cast<uint16_t const*>(args.x) + token * args.x_stride;
    auto const* weight = static_cast<uint16_t const*>(args.weight) + expert * args.weight_stride;
    auto has_expert = [&](int r) { return AllExperts % Experts == 0 || expert + 8 * r < AllExperts; };

    // L2 is coherent, so unlike a read this is safe while the previous kernel may still be writing the weight.
    MOE_NO_UNROLL
    for (int k = begin + 64 * (warp * 4 + lane % 4); k < end && tile.row == 0; k += 64 * 4 * kDecodeWarps) {
      MOE_UNROLL
      for (int r = 0; r < kExpertRows; ++r) {
        if (has_expert(r)) asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + 8 * r * args.weight_stride + k));
      }
    }
    float4 sums[kBlocks] = {};
    int k = begin + 32 * warp + 8 * (lane % 4);
    wait_for_previous_kernel();

    MOE_NO_UNROLL
    for (int done = begin; done < end; done += kInFlight * kRound, k += kInFlight * kRound) {
      uint4 loaded[kInFlight][kRows];
      MOE_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        int at = k + turn * kRound;
        MOE_UNROLL
        for (int r = 0; r < kTokenRows; ++r) {
          loaded[turn][r] = load_or_zero(x + 8 * r * args.x_stride + at, at < end && token + 8 * r < args.tokens);
        }
        MOE_UNROLL
        for (int r = 0; r < kExpertRows; ++r) {
          loaded[turn][kTokenRows + r] = load_or_zero(weight + 8 * r * args.weight_stride + at, at < end && has_expert(r));
        }
      }
      // The order of the hidden elements is free if both operands agree, so a thread's 16 bytes feed two steps.
      MOE_UNROLL
      for (int n = 0; n < kInFlight * kBlocks; ++n) {
        int turn = n / kBlocks, block = n % kBlocks;
        uint4 upper = loaded[turn][block / kExpertRows * 2], lower = loaded[turn][block / kExpertRows * 2 + 1];
        uint4 experts = loaded[turn][kTokenRows + block % kExpertRows];
        multiply(sums[block], {upper.x, lower.x, upper.y, lower.y}, {experts.x, experts.y});
        multiply(sums[block], {upper.z, lower.z, upper.w, lower.w}, {experts.z, experts.w});
      }
    }

    MOE_UNROLL
    for (int block = 0; block < kBlocks; ++block) shared.sums[warp][block][lane] = sums[block];
    __syncthreads();
    // A block is 16 tokens by 8 experts. A lane has two neighbouring experts, of two tokens 8 apart.
    MOE_UNROLL
    for (int n = 0; n < ceil_div(kBlocks, kDecodeWarps); ++n) {
      int block = n * kDecodeWarps + warp;
      if (block >= kBlocks) break;
      float4 sum = shared.sums[0][block][lane];
      MOE_UNROLL
      for (int w = 1; w < kDecodeWarps; ++w) {
        float4 term = shared.sums[w][block][lane];
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
      int row = token + block / kExpertRows * 16, column = tile.column * Experts + block % kExpertRows * 8 + lane % 4 * 2;
      float* target = partial + (row * grid.splits.value + tile.split) * Pitch + column;
      if (column < Pitch && row < args.tokens) publish(target, sum.x, sum.y);
      if (column < Pitch && row + 8 < args.tokens) publish(target + 8 * grid.splits.value * Pitch, sum.z, sum.w);
    }
  }

 private:
  static MOE_DEVICE uint4 load_or_zero(void const* address, bool wanted) {
    uint4 v{};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(address), "r"(int(wanted)));
    return v;
  }

  static MOE_DEVICE void multiply(float4& sum, uint4 a, uint2 b) {
#define MOE_MMA(types)                                                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
               "{%0, %1, %2, %3};"                                                                               \
               : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)                                              \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (kOperands == Dtype::kBFloat16) MOE_MMA("bf16.bf16");
    else MOE_MMA("f16.f16");
#undef MOE_MMA
  }

  // A word of all zeros means "not yet", so zero is written as -0.
  static MOE_DEVICE void publish(float* address, float first, float second) {
    auto word = [](float x) { return x == 0.f ? kNegativeZero : __float_as_uint(x); };
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(word(first)), "r"(word(second)) : "memory");
  }
};

}  // namespace moe_gate
