// A few tokens, where latency is everything: every SM reads a small piece of the weight.
//
// Most CTAs are multipliers, each with a tile of tokens and experts and a slice of the hidden dimension. They leave
// partial logits in a workspace of zeros, and never write a plain zero. The grid's last rows are selectors, a warp or a
// whole CTA to a token, which read until no zero is left and then zero what they read. The data is its own flag, so
// there is no fence and no counter. CTAs start row by row, so a selector waits only for multipliers that are already
// running.
#pragma once

#include "common/workspace.cuh"
#include "router/decode_gemv.cuh"
#include "router/decode_tma.cuh"
#include "router/team.cuh"

namespace moe_gate {

using DecodePool = WorkspacePool<32 << 20>;
static __device__ DecodePool decode_pool;
// In place of a workspace's address, it asks the pool for one that captured graphs share.
constexpr uintptr_t kSharedWorkspace = 1;

// Takes a token's logits from the workspace, laid out as `Row`.
template <class Rule, class Row>
class DecodeCollector {
  static constexpr int N = Row::kValues, kPitch = round_up(Rule::kExperts, 8), kWidth = Row::kVector;

 public:
  // Sums the token's slices in order, as many at once as registers allow.
  static MOE_DEVICE void collect(DecodeParams const& params, int token, float (&z)[N]) {
    constexpr int kMost = least(8, ceil_pow2(64 / N + 1) / 2);
    int splits = params.schedule.splits;
    float* slices = params.partial + token * splits * kPitch + Row::column(0);
    MOE_NO_UNROLL
    for (int done = 0; done < splits; done += kMost) add_slices<kMost>(slices + done * kPitch, splits - done, z);
  }

 private:
  template <int Most>
  static MOE_DEVICE void add_slices(float* slices, int count, float (&z)[N]) {
    // Small counts each get their own code: ptxas would make a lone optional load wait for the others to return.
    constexpr int kFewer = Most > 4 ? Most / 2 : Most - 1;
    if constexpr (kFewer > 0) {
      if (count <= kFewer) return add_slices<kFewer>(slices, count, z);
    }
    auto each_vector = [&](auto body) {
      MOE_UNROLL
      for (int n = 0; n < Most * N; n += kWidth) {
        int slice = n / N, i = n % N;
        if ((slice <= kFewer || slice < count) && Row::within(i, 0, kPitch))
          body(n, slices + slice * kPitch + Row::first_column(i));
      }
    };
    unsigned words[Most * N];
    MOE_UNROLL
    for (int n = 0; n < Most * N; ++n) words[n] = kNegativeZero;
    for (bool missing = true; missing;) {
      each_vector([&](int n, float const* address) { load_volatile<kWidth>(address, words + n); });
      unsigned smallest[4] = {~0u, ~0u, ~0u, ~0u};
      MOE_UNROLL
      for (int n = 0; n < Most * N; ++n) smallest[n % 4] = min(smallest[n % 4], words[n]);
      missing = __any_sync(kWholeWarp, min(min(smallest[0], smallest[1]), min(smallest[2], smallest[3])) == 0);
    }
    MOE_UNROLL
    for (int n = 0; n < Most * N; ++n) z[n % N] += __uint_as_float(words[n]);
    each_vector([](int, float* address) { *reinterpret_cast<Vector<kWidth>*>(address) = {}; });
  }

  template <int Width>
  static MOE_DEVICE void load_volatile(float const* address, unsigned* w) {
    if constexpr (Width == 4) {
      asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(address)
                   : "memory");
    } else if constexpr (Width == 2) {
      asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address) : "memory");
    } else {
      asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(address) : "memory");
    }
  }
};

// Each warp of the CTA routes its own tokens.
template <class Rule>
struct WarpSelectors {
  using Row = LoadedRow<Rule, 32>;
  using Tables = ExpertTables<Rule, Row::kColumns>;
  using Select = Selector<Rule, Row, Tables>;

  struct Shared {
    Tables tables;
    typename Select::Scratch scratch[kDecodeWarps];
  };

  static MOE_DEVICE void run(DecodeParams const& params, Shared& shared, int index) {
    if (!Rule::kHistogram && params.is_inference) select(params, params.args.for_inference(), shared, index);
    else select(params, params.args, shared, index);
  }

 private:
  static MOE_DEVICE void select(DecodeParams const& params, Arguments const& args, Shared& shared, int index) {
    Alone alone;
    Select selector(args, shared.tables, shared.scratch, {int(threadIdx.x), 32 * kDecodeWarps}, alone);
    int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), first = index + params.schedule.selectors * warp;
    // A warp with no token routes one past the end, which fetches the code for the waiting warp on its scheduler.
    int end = most(args.tokens, first + 1);
    MOE_NO_UNROLL
    for (int token = first; token < end; token += params.schedule.selectors * kDecodeWarps) {
      float z[Row::kValues] = {};
      if (token < args.tokens) DecodeCollector<Rule, Row>::collect(params, token, z);
      selector.route(z, token);
    }
    selector.write_record(index, [] { __syncthreads(); });
  }
};

// The whole CTA routes one token.
template <class Rule>
struct TeamSelector {
  static_assert(kTeamThreads == 32 * kDecodeWarps);
  using Row = typename Team<Rule>::Row;
  using Shared = typename Team<Rule>::Shared;

  static MOE_DEVICE void run(DecodeParams const& params, Shared& shared, int token) {
    Arguments args = Team<Rule>::as_routable(params.args);
    Alone alone;
    Team<Rule> team(args, shared, alone);
    // While the multipliers work, a token past the end fetches the code.
    MOE_NO_UNROLL
    for (int pass = 0; pass < 2; ++pass) {
      float z[Row::kValues] = {};
      if (pass) DecodeCollector<Rule, Row>::collect(params, token, z);
      team.route(z, pass ? token : args.tokens);
    }
  }
};

template <int Tokens, int Experts>
struct DecodeTile {
  static constexpr bool kByTma = Experts == kTmaTileExperts;
};

template <class... Tiles>
struct DecodeTiles {
  static constexpr bool kByTma = (Tiles::kByTma || ...);
  using Params = std::conditional_t<kByTma, DecodeTmaParams, DecodeParams>;
};

// Runs the multiplier of the schedule's shape, which is one of those listed. They ascend by tokens and then experts.
template <class Rule, Dtype kOperands, int Tokens, int Experts, class... Others, class Params>
MOE_DEVICE void multiply_as(DecodeTiles<DecodeTile<Tokens, Experts>, Others...>, Params const& params, char* shared) {
  if constexpr (sizeof...(Others) > 0) {
    if (params.schedule.tile_tokens * 256 + params.schedule.tile_experts > Tokens * 256 + Experts)
      return multiply_as<Rule, kOperands>(DecodeTiles<Others...>{}, params, shared);
  }
  if constexpr (Tokens == 1) multiply_one_token<kOperands, Rule::kExperts>(params, shared);
  else if constexpr (Experts == kTmaTileExperts)
    multiply_by_tma<kOperands, Rule::kFloat32Weight, Rule::kExperts, Tokens>(params, shared);
  else DecodeMultiplier<kOperands, Rule::kFloat32Weight, Rule::kExperts, Tokens, Experts>::run(params, shared);
}

// Registers for two CTAs to an SM, so that the next launch's can prefetch their weights while ours run.
template <class Rule, class Config, class Selectors>
__global__ void __launch_bounds__(32 * kDecodeWarps, 2)
    decode_kernel(__grid_constant__ typename Config::Tiles::Params const params) {
  extern __shared__ __align__(1024) char memory[];
  if (int row = blockIdx.y - params.tiles; row >= 0) {
    int index = row * gridDim.x + blockIdx.x;
    if (index >= params.schedule.selectors) return;
    auto& shared = *reinterpret_cast<typename Selectors::Shared*>(memory);
    shared.tables.prefetch(params.args, threadIdx.x);
    wait_for_previous_kernel();
    shared.tables.template fill<32 * kDecodeWarps>(params.args, 0, {int(threadIdx.x), 32 * kDecodeWarps});
    __syncthreads();
    Selectors::run(params, shared, index);
  } else {
    multiply_as<Rule, Config::kOperands>(typename Config::Tiles{}, params, memory);
  }
}

template <class Rule, class Config, class Selectors>
cudaError_t launch_decode_with(Queue queue, typename Config::Tiles::Params const& params) {
  DecodeSchedule const& schedule = params.schedule;
  Geometry geometry{dim3(schedule.splits, params.tiles + ceil_div(schedule.selectors, schedule.splits)),
                    32 * kDecodeWarps, most(kDecodeWarps * schedule.warp_bytes, sizeof(typename Selectors::Shared))};
  return launch<decode_kernel<Rule, Config, Selectors>>(geometry, queue, params);
}

// `Config` has kOperands, the `DecodeTiles` to compile as Tiles, and kTeams if a `Team` takes the rule.
// Unless `args.workspace` is an address, it borrows a workspace from the pool.
template <class Rule, class Config>
cudaError_t launch_decode(Queue queue, Arguments const& args, DecodeSchedule const& schedule) {
  void* partial = args.workspace;
  int pitch = round_up(Rule::kExperts, 8), bytes = args.tokens * schedule.splits * pitch * sizeof(float);
  bool graphs_share = reinterpret_cast<uintptr_t>(partial) == kSharedWorkspace;
  if (!partial || graphs_share) MOE_TRY(DecodePool::borrow(decode_pool, queue, bytes, partial, graphs_share));
  if (!partial) return kPoolExhausted;

  int tiles = ceil_div(args.tokens, schedule.tile_tokens) * ceil_div(pitch, schedule.tile_experts);
  using Mainloop = SplitMainloop<Config::kOperands, Rule::kFloat32Weight>;
  bool by_tma = schedule.tile_experts == kTmaTileExperts;
  int slice = round_up(ceil_div(args.hidden, schedule.splits), kTileDepth);
  // Loads by the warps themselves are less delayed by a long prefetch.
  int prefetched = (by_tma ? 1 : 2) * Mainloop::prefetched_steps(Rule::kExperts) / schedule.splits * kTileDepth;
  typename Config::Tiles::Params params{};
  static_cast<DecodeParams&>(params) = {
      schedule, tiles, args.is_inference(), slice, prefetched, static_cast<float*>(partial), args};
  if constexpr (Config::Tiles::kByTma) {
    if (by_tma)
      MOE_TRY(Mainloop::encode(params.weight, params.x, args, Rule::kExperts, kTmaTileExperts, schedule.token_lines));
  }
  if constexpr (Config::kTeams) {
    if (schedule.team && Team<Rule>::can_route(args))
      return launch_decode_with<Rule, Config, TeamSelector<Rule>>(queue, params);
  }
  MOE_TRY((launch_decode_with<Rule, Config, WarpSelectors<Rule>>(queue, params)));
  return launch_totals<Rule>(queue, args, schedule.selectors);
}

}  // namespace moe_gate
