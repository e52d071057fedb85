// A few tokens, where latency is everything: every SM reads a piece of the weight straight into registers.
//
// Most CTAs are multipliers, each with a tile of tokens and experts and a slice of the hidden dimension. They leave
// partial logits in a workspace of zeros, and never write a plain zero. The last CTAs are selectors, a warp to a token,
// which read until no zero is left and then zero what they read. The data is its own flag, so there is no fence and no
// counter. CTAs start in order, so a selector waits only for multipliers that are already running.
#pragma once

#include "common/scheduler.cuh"
#include "common/workspace.cuh"
#include "router/decode_mainloop.cuh"
#include "router/selector.cuh"

namespace moe_gate {

// Chosen by moe_gate/cuda/schedule.py.
struct DecodeSchedule {
  int tile_tokens, tile_experts;  // one of the shapes in `launch_decode`
  int splits;                     // slices of the hidden dimension
  int selectors;                  // CTAs
};

using DecodePool = WorkspacePool<16 << 20>;
static __device__ DecodePool decode_pool;

struct DecodeParams {
  Arguments args;
  TileGrid grid;
  int multipliers, selectors;
  float* partial;  // [tokens, splits, pitch]
};

template <class Rule>
struct DecodeSelector {
  using Row = LoadedRow<Rule, 32>;
  using Tables = ExpertTables<Rule, Row::kColumns>;
  using Select = Selector<Rule, Row, Tables>;
  static constexpr int N = Row::kValues, kPitch = round_up(Rule::kExperts, 8), kWidth = Row::kVector;

  struct Shared {
    Tables tables;
    typename Select::Scratch scratch[kDecodeWarps];
  };

  static MOE_DEVICE void run(DecodeParams const& params, Shared& shared, int index) {
    Arguments const& args = params.args;
    Team team{int(threadIdx.x), 32 * kDecodeWarps};
    Alone alone;
    Select selector(args, shared.tables, shared.scratch, team, alone);
    int first = index + params.selectors * __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    int step = params.selectors * kDecodeWarps;

    // The first round is a rehearsal on no token, while we would only be waiting. It fetches the code and the parameters.
    MOE_NO_UNROLL
    for (int token = first - step; token < args.tokens; token += step) {
      float z[N] = {};
      if (token >= 0) collect(params, token, z);
      if (first < args.tokens) selector.route(z, token < 0 ? args.tokens : token);
      if (token < 0) {
        wait_for_previous_kernel();
        shared.tables.fill(args, 0, team);
        __syncthreads();
      }
    }
    selector.write_record(index, [] { __syncthreads(); });
  }

 private:
  // Sums the token's slices in order, several in flight.
  static MOE_DEVICE void collect(DecodeParams const& params, int token, float (&z)[N]) {
    constexpr int kInFlight = most(1, least(4, 48 / N));
    int splits = params.grid.splits.value;
    float* slices = params.partial + token * splits * kPitch + Row::column(0);
    MOE_NO_UNROLL
    for (int left = splits; left > 0; left -= kInFlight, slices += kInFlight * kPitch) {
      auto each_vector = [&](auto body) {
        MOE_UNROLL
        for (int s = 0; s < kInFlight; ++s) {
          MOE_UNROLL
          for (int i = 0; i < N; i += kWidth) {
            if (s < left && Row::within(i, 0, kPitch)) body(s * N + i, slices + s * kPitch + Row::first_column(i));
          }
        }
      };
      unsigned words[kInFlight * N], smallest;
      MOE_UNROLL
      for (int i = 0; i < kInFlight * N; ++i) words[i] = kNegativeZero;
      do {
        each_vector([&](int i, float const* address) { load_volatile<kWidth>(address, words + i); });
        smallest = words[0];
        MOE_UNROLL
        for (int i = 1; i < kInFlight * N; ++i) smallest = min(smallest, words[i]);
      } while (__any_sync(kWholeWarp, smallest == 0));
      MOE_UNROLL
      for (int i = 0; i < kInFlight * N; ++i) z[i % N] += __uint_as_float(words[i]);
      each_vector([](int, float* address) { *reinterpret_cast<Vector<kWidth>*>(address) = {}; });
    }
  }

  template <int Width>
  static MOE_DEVICE void load_volatile(float const* address, unsigned* w) {
    if constexpr (Width == 4) {
      asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address) : "memory");
    } else if constexpr (Width == 2) {
      asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address) : "memory");
    } else {
      asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(address) : "memory");
    }
  }
};

// Two CTAs to an SM, so that the next launch's can prefetch their weights while ours run.
template <class Rule, class Multiplier>
__global__ void __launch_bounds__(32 * kDecodeWarps, 2) decode_kernel(__grid_constant__ DecodeParams const params) {
  using Selector = DecodeSelector<Rule>;
  extern __shared__ __align__(16) char shared[];
  if (int index = blockIdx.x - params.multipliers; index >= 0) {
    Selector::run(params, *reinterpret_cast<typename Selector::Shared*>(shared), index);
  } else {
    SingleTileScheduler work(params.grid, blockIdx.x, params.multipliers);
    Multiplier::run(params.args, params.grid, work.tile(), params.partial, *reinterpret_cast<typename Multiplier::Shared*>(shared));
  }
}

// Launches nothing and returns cudaErrorNotReady if the pool has run out: call again with a zeroed `args.workspace`.
template <class Rule, Dtype kOperands, int Tokens, int Experts>
cudaError_t launch_decode_tile(Arguments const& args, DecodeSchedule const& schedule) {
  using Selector = DecodeSelector<Rule>;
  using Multiplier = DecodeMultiplier<kOperands, Rule::kExperts, Selector::kPitch, Tokens, Experts>;
  void* partial = args.workspace;
  int bytes = args.tokens * schedule.splits * Selector::kPitch * sizeof(float);
  if (!partial) MOE_TRY(DecodePool::borrow(decode_pool, args.queue, bytes, partial));
  if (!partial) return cudaErrorNotReady;

  TileGrid grid{ceil_div(args.tokens, Tokens), ceil_div(Rule::kExperts, Experts), schedule.splits};
  DecodeParams params{args, grid, SingleTileScheduler::ctas(grid, 0), schedule.selectors, static_cast<float*>(partial)};
  Geometry geometry{params.multipliers + params.selectors, 32 * kDecodeWarps,
                    most(sizeof(typename Selector::Shared), sizeof(typename Multiplier::Shared))};
  MOE_TRY((launch<decode_kernel<Rule, Multiplier>>(geometry, args.queue, params)));
  return launch_totals<Rule>(args, params.selectors);
}

template <class Rule, Dtype kOperands>
cudaError_t launch_decode(Arguments const& args, DecodeSchedule const& schedule) {
  auto is = [&](int tokens, int experts) { return schedule.tile_tokens == tokens && schedule.tile_experts == experts; };
  if (is(16, 8)) return launch_decode_tile<Rule, kOperands, 16, 8>(args, schedule);
  if (is(16, 16)) return launch_decode_tile<Rule, kOperands, 16, 16>(args, schedule);
  if (is(16, 32)) return launch_decode_tile<Rule, kOperands, 16, 32>(args, schedule);
  if (is(32, 32)) return launch_decode_tile<Rule, kOperands, 32, 32>(args, schedule);
  if (is(32, 48)) return launch_decode_tile<Rule, kOperands, 32, 48>(args, schedule);
  return cudaErrorInvalidValue;
}

}  // namespace moe_gate
