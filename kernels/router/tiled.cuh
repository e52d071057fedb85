// Wide gates, where the clusters of the other kernels would leave SMs idle or have each read the whole weight.
//
// A GEMM leaves partial logits in L2 (tiled_gemm.cuh). A second kernel sums each token's slices in order and selects,
// with a warp or a whole CTA to a token.
#pragma once

#include "router/team.cuh"
#include "router/tiled_gemm.cuh"

namespace moe_gate {

// One token's partial logits in the workspace, to be read as `Row`.
template <int Experts, class Row>
class Slices {
  static constexpr int N = Row::kValues, kWidth = Row::kVector, kPitch = tiled_pitch(Experts);

 public:
  MOE_DEVICE Slices(void* workspace, int splits, unsigned token)
      : start_(static_cast<float*>(workspace) + int64_t(token) * (splits * kPitch)), splits_(splits) {}

  MOE_DEVICE void read(int slice, float (&values)[N]) const {
    MOE_UNROLL
    for (int i = 0; i < N; i += kWidth) {
      Vector<kWidth> part{};
      if (Row::within(i, 0, Experts))
        part = *reinterpret_cast<Vector<kWidth> const*>(start_ + slice * kPitch + Row::column(i));
      MOE_UNROLL
      for (int j = 0; j < kWidth; ++j) values[i + j] = part.at[j];
    }
  }

  // Adds the slices after the first in order, and reads as many at once as registers allow.
  MOE_DEVICE void add_later(float (&z)[N]) const {
    constexpr int kAtOnce = most(1, least(7, 56 / N));
    MOE_NO_UNROLL
    for (int first = 1; first < splits_; first += kAtOnce) {
      float parts[kAtOnce][N] = {};
      MOE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        if (n == 0 || first + n < splits_) read(first + n, parts[n]);
      }
      MOE_UNROLL
      for (int n = 0; n < kAtOnce * N; ++n) z[n % N] += parts[n / N][n % N];
    }
  }

  // Tells L2 that nobody will read the slices again. It would otherwise write them to memory during the next kernels.
  MOE_DEVICE void discard(ThreadGroup group) const {
    MOE_NO_UNROLL
    for (int at = 32 * group.thread; at < splits_ * kPitch; at += 32 * group.size)
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(start_ + at) : "memory");
  }

 private:
  float* start_;
  int splits_;
};

// Each warp routes its own tokens. Four or five CTAs fit an SM. With the registers for eight, and no reading ahead,
// 2,000 tokens take a tenth longer.
template <class Rule, bool kInference>
struct TiledWarps {
  using Row = LoadedRow<Rule, 32>;
  using Tables = ExpertTables<Rule, Row::kColumns>;
  using Select = Selector<Rule, Row, Tables>;
  static constexpr int N = Row::kValues, kWarps = 4, kThreads = 32 * kWarps;
  static constexpr int kRegisters = kInference ? 112 : 128;
  static constexpr int kCtasPerSm = N > 8 && N <= 16 ? 8 : 4;  // to launch: such rows leave room for five at a time

  struct Shared {
    Tables tables;
    typename Select::Scratch scratch[kWarps];
  };

  static MOE_DEVICE Arguments known(Arguments const& args) { return kInference ? args.for_inference() : args; }

  static MOE_DEVICE void run(Arguments const& args, int splits, Shared& shared) {
    Alone alone;
    Select selector(args, shared.tables, shared.scratch, {int(threadIdx.x), kThreads}, alone);
    auto slices_of = [&](unsigned token) { return Slices<Rule::kExperts, Row>(args.workspace, splits, token); };
    // From the start, since the GEMM wrote those tokens last.
    unsigned token = __shfl_sync(kWholeWarp, blockIdx.x * kWarps + threadIdx.x / 32, 0), step = gridDim.x * kWarps;
    wait_for_previous_kernel();

    // A token's first slice is on its way while the token before it is routed.
    float next[N] = {};
    if (token < args.tokens) slices_of(token).read(0, next);
    MOE_NO_UNROLL
    for (; token < args.tokens; token += step) {
      float z[N];
      MOE_UNROLL
      for (int i = 0; i < N; ++i) z[i] = next[i];
      slices_of(token).add_later(z);
      if (token + step < args.tokens) slices_of(token + step).read(0, next);
      selector.route(z, token);
      slices_of(token).discard({Row::lane(), 32});
    }
    selector.write_record(blockIdx.x, [] { __syncthreads(); });
  }
};

// The whole CTA routes one token.
template <class Rule>
struct TiledTeam {
  using Row = typename Team<Rule>::Row;
  using Shared = typename Team<Rule>::Shared;
  static constexpr int kThreads = kTeamThreads, kRegisters = 48;

  static MOE_DEVICE Arguments known(Arguments const& args) { return Team<Rule>::as_routable(args); }

  static MOE_DEVICE void run(Arguments const& args, int splits, Shared& shared) {
    Alone alone;
    Team<Rule> team(args, shared, alone);
    Slices<Rule::kExperts, Row> slices(args.workspace, splits, blockIdx.x);
    wait_for_previous_kernel();
    float z[Row::kValues];
    slices.read(0, z);
    slices.add_later(z);
    team.route(z, blockIdx.x);
    slices.discard({int(threadIdx.x), kThreads});
  }
};

struct TiledSelectParams {
  Arguments args;
  int splits;
};

// Some of its CTAs fit beside the GEMM's small tiles, and set up while it runs.
template <class Selectors>
__global__ void __maxnreg__(Selectors::kRegisters)
    tiled_select_kernel(__grid_constant__ TiledSelectParams const params) {
#ifdef __CUDA_ARCH__  // or the host's pass would instantiate the whole kernel too
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<typename Selectors::Shared*>(memory);
  Arguments const args = Selectors::known(params.args);
  // The GEMM lets us start only once all before it has finished, and it writes no bias.
  shared.tables.template fill<Selectors::kThreads>(args, 0, {int(threadIdx.x), Selectors::kThreads});
  __syncthreads();
  Selectors::run(args, params.splits, shared);
#endif
}

template <class Selectors>
cudaError_t launch_tiled_select(int ctas, Queue queue, TiledSelectParams const& params) {
  Geometry geometry{ctas, Selectors::kThreads, sizeof(typename Selectors::Shared)};
  return launch<tiled_select_kernel<Selectors>>(geometry, queue, params);
}

// `Config` has kOperands, and kTeams if a `Team` takes the rule.
template <class Rule, class Config>
cudaError_t launch_tiled(Queue queue, Arguments const& args, TiledSchedule const& schedule) {
  using Inference = TiledWarps<Rule, true>;
  MOE_TRY((launch_tiled_gemm<Config::kOperands, Rule::kExperts>(queue, args, schedule)));
  TiledSelectParams params{args, schedule.splits};
  if constexpr (Config::kTeams) {
    if (schedule.team && Team<Rule>::can_route(args))
      return launch_tiled_select<TiledTeam<Rule>>(args.tokens, queue, params);
  }
  int useful = ceil_div(args.tokens, Inference::kWarps);
  if constexpr (!Rule::kHistogram) {
    if (args.is_inference())
      return launch_tiled_select<Inference>(least(useful, Inference::kCtasPerSm * schedule.ctas), queue, params);
  }
  int ctas = least(useful, schedule.records);
  MOE_TRY((launch_tiled_select<TiledWarps<Rule, false>>(ctas, queue, params)));
  return launch_totals<Rule>(queue, args, ctas);
}

}  // namespace moe_gate
