// The GEMM of the decode kernel: one small tile of logits over one slice of the hidden dimension.
//
// The warps share the slice round robin, 64 elements at a time, and each stages its own operands. Nothing but the final
// sum makes one warp wait for another, and the first bytes arrive sooner than through the TMA engine. A lone warp takes
// some five cycles for each instruction, so the loops only advance addresses that were worked out once.
#pragma once

#include <type_traits>

#include "common/barrier.cuh"
#include "common/mma.cuh"
#include "router/float32.cuh"

namespace moe_gate {

constexpr int kDecodeWarps = 8;
constexpr unsigned kNegativeZero = 0x80000000u;

// Chosen by moe_gate/cuda/router/schedule.py. The shared memory is laid out by decode.py beside it.
struct DecodeSchedule {
  int tile_tokens, tile_experts;  // one of the kernel's `DecodeTiles`
  int splits;                     // slices of the hidden dimension
  int stages;                     // one for each round, up to kMostDecodeStages; by TMA, up to a `SplitRing`'s
  int selectors;                  // CTAs
  int team;                       // they are one to each token, and route it as a team if the call allows
  int token_lines;                // of a stage: no more than the batch needs
  int stage_bytes, warp_bytes;    // kDecodeWarps times the second is a multiplier's shared memory
};

constexpr int kMostDecodeStages = 8;

// The grid is `splits` CTAs across. Its first `tiles` rows are multipliers, and the rest are selectors.
struct DecodeParams {
  DecodeSchedule schedule;
  int tiles, is_inference;
  int slice, prefetched;  // elements of the hidden dimension, and those of them that are prefetched: multiples of 64
  float* partial;         // [tokens, splits, pitch]
  Arguments args;
};

// What a multiplier has to do.
template <int AllExperts, int Tokens, int Experts>
struct DecodeWork {
  static constexpr unsigned kPitch = round_up(AllExperts, 8), kColumns = ceil_div(kPitch, Experts);
  int row, first_token, first_expert;
  int begin, length;  // its slice of the hidden dimension; there is none if `length` is not positive

  MOE_DEVICE explicit DecodeWork(DecodeParams const& params)
      : row(blockIdx.y / kColumns),
        first_token(row * Tokens),
        first_expert(blockIdx.y % kColumns * Experts),
        begin(blockIdx.x * params.slice),
        length(least(params.slice, params.args.hidden - begin)) {}

  // A place in the tile.
  MOE_DEVICE bool has_expert(int expert) const { return kPitch % Experts == 0 || first_expert + expert < kPitch; }
  MOE_DEVICE float* partial(DecodeParams const& params, int token, int expert) const {
    return params.partial + (((first_token + token) * gridDim.x + blockIdx.x) * kPitch + first_expert + expert);
  }
};

// Keeps a value's arithmetic here, where a warp would wait anyway. The compiler would move it to where it is used.
template <class T>
MOE_DEVICE void compute_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// A word of all zeros means "not yet". Rounded down, the sum with -0 turns +0 into -0 and changes nothing else.
MOE_DEVICE float published(float x) { return __fadd_rd(x, -0.f); }

MOE_DEVICE void publish_if(bool wanted, float* address, float x) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.relaxed.gpu.global.f32 [%1], %2; }" ::"r"(int(wanted)),
               "l"(address), "f"(published(x))
               : "memory");
}

MOE_DEVICE void publish_if(bool wanted, float* address, float2 pair) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.relaxed.gpu.global.v2.f32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
      "l"(address), "f"(published(pair.x)), "f"(published(pair.y))
      : "memory");
}

template <Dtype kOperands, bool kFloat32Weight, int AllExperts, int Tokens, int Experts>
class DecodeMultiplier {
  using Weight = std::conditional_t<kFloat32Weight, float, uint16_t>;
  static constexpr int kWeightLines = Experts * sizeof(Weight) / 2, kAcross = Experts / 8;
  static constexpr int kBlocks = Tokens / 16 * kAcross, kRound = 64 * kDecodeWarps;

  // A stage is lines of the experts, then for float32 of their second 32 elements, then of the tokens.
  // Odd lines have their chunks swapped, so that what two rows' lanes read together never shares a bank.
  static constexpr int kLine = 128;
  using Sums = float2[2 * kBlocks][32];  // in place of the stages; each is 8 tokens by 8 experts, half of a block

 public:
  static MOE_DEVICE void run(DecodeParams const& params, char* shared) {
    Arguments const& args = params.args;
    DecodeSchedule const& schedule = params.schedule;
    DecodeWork<AllExperts, Tokens, Experts> work(params);
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, begin = work.begin + 64 * warp;
    int rows = AllExperts % Experts ? AllExperts - work.first_expert : Experts;
    Operand<Weight, Experts> weight(args.weight, args.weight_stride, work.first_expert, rows, begin);
    weight.prefetch(work.row == 0 ? least(work.length, params.prefetched) - 64 * warp : 0);
    Operand<uint16_t, Tokens> x(args.x, args.x_stride, work.first_token, args.tokens - work.first_token, begin);
    auto sums_of = [&](int w) -> Sums& { return *reinterpret_cast<Sums*>(shared + w * schedule.warp_bytes); };
    uint32_t first_stage = shared_address(sums_of(warp));
    uint32_t past_stages = first_stage + schedule.stages * schedule.stage_bytes, stage = first_stage;
    wait_for_previous_kernel();
    int left = work.length - 64 * warp;
    MOE_NO_UNROLL
    do {
      weight.fetch(stage, left);
      x.fetch(stage + kWeightLines * kLine, left);
      commit_copies();
      left -= kRound;
    } while ((stage += schedule.stage_bytes) < past_stages);
    // The wait takes only a constant, so empty groups stand for the stages that are not in flight.
    int missing = kMostDecodeStages - schedule.stages;
    if (missing & 1) commit_copies();
    if (missing & 2) commit_copies<2>();
    if (missing & 4) commit_copies<4>();

    // Warp w will add up the w-th of everyone's `Sums`, where a lane has two neighbouring experts of one token.
    int token = warp % 2 * 8 + lane / 4, expert = warp / 2 * 8 + lane % 4 * 2;
    float* target = work.partial(params, token, expert);
    compute_now(target);

    float4 sums[kBlocks] = {};
    int round = 0;
    MOE_NO_UNROLL
    do {
      asm volatile("cp.async.wait_group %0;" ::"n"(kMostDecodeStages - 1) : "memory");
      __syncwarp();
      multiply(first_stage + round * schedule.stage_bytes, schedule.token_lines, sums);
      commit_copies();
    } while (++round < schedule.stages);
    __syncwarp();
    MOE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      sums_of(warp)[2 * block][lane] = {sums[block].x, sums[block].y};
      sums_of(warp)[2 * block + 1][lane] = {sums[block].z, sums[block].w};
    }
    __syncthreads();
    static_assert(2 * kBlocks <= kDecodeWarps || 2 * kAcross == kDecodeWarps, "a warp's next sums are 16 tokens on");
    MOE_UNROLL
    for (int n = 0; n < Tokens / 16; ++n) {
      float2 terms[kDecodeWarps];
      MOE_UNROLL
      for (int w = 0; w < kDecodeWarps; ++w) terms[w] = sums_of(w)[n * kDecodeWarps + warp % (2 * kAcross)][lane];
      MOE_UNROLL
      for (int w = 0; w < kDecodeWarps - 1; ++w) {  // a tree: each sum takes the place of a term that has been added
        float2 a = terms[2 * w % kDecodeWarps], b = terms[(2 * w + 1) % kDecodeWarps];
        terms[w] = {a.x + b.x, a.y + b.y};
      }
      bool exists = warp < 2 * kAcross && work.has_expert(expert) && work.first_token + token + 16 * n < args.tokens;
      publish_if(exists, target + 16 * n * gridDim.x * work.kPitch, terms[kDecodeWarps - 2]);
    }
  }

 private:
  template <int Groups = 1>
  static MOE_DEVICE void commit_copies() {
    MOE_UNROLL
    for (int i = 0; i < Groups; ++i) asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Eight lanes copy one 128-byte line: half lines would halve what an SM can take in.
  // Rows that do not exist are left as they are, and reach only logits that nobody uses.
  template <class T, int Rows>
  struct Operand {
    static constexpr int kPerChunk = 16 / sizeof(T), kPerLine = 8 * kPerChunk, kSwap = sizeof(T) == 2 ? 4 : 1;
    T const* next[Rows / 4];  // the lane's chunk of each of its rows
    int row, rows, chunk;

    MOE_DEVICE Operand(void const* matrix, int64_t stride, int first, int rows, int column)
        : row(threadIdx.x / 8 % 4), rows(rows), chunk(threadIdx.x % 8) {
      next[0] = static_cast<T const*>(matrix) + unsigned(first + row) * stride + unsigned(column + chunk * kPerChunk);
      MOE_UNROLL
      for (int i = 1; i < Rows / 4; ++i) next[i] = next[i - 1] + 4 * stride;
    }

    // Pulls the warp's share of the first `elements` into L2. The eight lanes of a line take a round each.
    MOE_DEVICE void prefetch(int elements) const {
      MOE_UNROLL
      for (int i = 0; i < Rows / 4; ++i) {
        MOE_UNROLL
        for (int k = 0; k < 64; k += kPerLine) {
          asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(
                           int(4 * i + row < rows & chunk * kRound + k < elements)),
                       "l"(next[i] + chunk * (kRound - kPerChunk) + k));
        }
      }
    }

    // One round. Only `left` elements exist, and the rest are zeros.
    MOE_DEVICE void fetch(uint32_t lines, int left) {
      uint32_t target = lines + row * kLine + (chunk ^ (row % 2 * kSwap)) * 16;
      MOE_UNROLL
      for (int i = 0; i < Rows / 4; ++i) {
        MOE_UNROLL
        for (int k = 0; k < 64; k += kPerLine) {
          asm volatile(
              "{ .reg .pred p, zeros; setp.ne.s32 p, %0, 0; setp.ge.s32 zeros, %1, %2;\n"
              "@p cp.async.cg.shared.global [%3], [%4], 16, zeros; }" ::"r"(int(4 * i + row < rows)),
              "r"(k + chunk * kPerChunk), "r"(left), "r"(target + (k / kPerLine * Rows + 4 * i) * kLine),
              "l"(next[i] + k)
              : "memory");
        }
        next[i] += kRound;
      }
    }
  };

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
