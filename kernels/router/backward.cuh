// The gradient of the raw logits, from those of the weights, the returned logits, the shares and both losses.
// For any card from sm_80 on.
#pragma once

#include "common/row.cuh"
#include "common/scheduler.cuh"
#include "router/arguments.cuh"
#include "router/scores.cuh"

namespace moe_gate {

// Absent gradients are null.
struct BackwardArguments {
  float const* saved;  // the logits: [tokens, experts] if `dense`, else the chosen ones, [tokens, K]
  void const* ids;     // [tokens, K]
  bool const* mask;    // [tokens]
  int64_t const* counts;
  float const* d_weights;  // [tokens, K]
  float const* d_logits;   // [tokens, experts]
  float const* d_shares;   // [experts]
  float const* d_balance;
  float const* d_z;
  void* gradient;  // [tokens, experts]

  int tokens, dense;
  Dtype dtype;  // of `gradient`
  Weighting weighting;
};

template <class Rule>
struct BackwardKernel {
  static constexpr int kExperts = Rule::kExperts, K = Rule::kTopK;
  using Score = typename Rule::Score;
  using Row = StridedRow<lanes_for(kExperts, 16), kExperts>;
  using Slots = StridedRow<Row::kLanes, K>;
  using Scheduler = StaticPersistentScheduler;
  static constexpr int N = Row::kValues, kThreads = 128, kTokens = kThreads / Row::kLanes;

  struct Shared {
    float d_shares[Row::kColumns];                       // of one token's shares, through the balance loss too
    float chosen[kTokens][Row::kColumns + Row::kLanes];  // the K slots' gradients, spread over a row of zeros
  };

  static MOE_HOST_DEVICE TileGrid grid(BackwardArguments const& args) { return {ceil_div(args.tokens, kTokens)}; }

  static MOE_DEVICE void run(BackwardArguments const& args, Shared& shared) {
    float* chosen = shared.chosen[threadIdx.x / Row::kLanes];
    each([&](int i) { chosen[Row::column(i)] = 0.f; });
    wait_for_previous_kernel();
    bool through_shares = args.d_shares || args.d_balance;
    bool through_softmax = Score::kNeedsRow && !args.weighting.renormalize;
    float per_token = through_shares || args.d_z ? prepare_losses(args, shared) : 0.f;
    float d_z_squares = args.d_z ? *args.d_z * per_token : 0.f;
    __syncthreads();

    for (Scheduler work(grid(args), blockIdx.x, gridDim.x); work.valid(); work.advance()) {
      int64_t index = int64_t(work.tile().row) * kTokens + threadIdx.x / Row::kLanes;
      int64_t token = index < args.tokens ? index : args.tokens - 1;  // spare rows keep in step and store nothing
      float z[N], gradient[N];
      each([&](int i) {
        int64_t at = token * kExperts + Row::column(i);
        z[i] = args.dense && is_expert(i) ? args.saved[at] : -INFINITY;
        gradient[i] = args.d_logits && is_expert(i) ? args.d_logits[at] : 0.f;
      });
      Chosen slots = load_chosen(args, token);
      bool real = !args.mask || args.mask[token];

      OnlineSoftmax softmax;
      float terms[N];
      if (args.dense) {
        softmax.update<Row>(z, [&](int i, float term) { terms[i] = term; });
        softmax.finish<Row>();
      }
      float d_log_sum = scatter_weights(args, slots, softmax, chosen);
      if (through_softmax || args.d_z) {
        d_log_sum = (through_softmax ? d_log_sum : 0.f) + (args.d_z ? 2.f * d_z_squares * softmax.log_sum_exp() : 0.f);
        float factor = d_log_sum * reciprocal(softmax.sum);
        each([&](int i) { gradient[i] += terms[i] * factor; });
      }
      if (through_shares) add_shares(z, terms, softmax, shared.d_shares, gradient);

      with_codec(args.dtype, [&](auto codec) {
        each([&](int i) {
          float total = (args.dense ? gradient[i] * cap_slope(args, z[i]) : 0.f) + chosen[Row::column(i)];
          chosen[Row::column(i)] = 0.f;
          if (index == token && is_expert(i)) {
            store(codec, args.gradient, token * kExperts + Row::column(i), real ? total : 0.f);
          }
        });
      });
      __syncwarp();
    }
  }

 private:
  struct Chosen {
    int ids[Slots::kValues];
    float logits[Slots::kValues], d_weights[Slots::kValues];
  };

  template <class Body>
  static MOE_DEVICE void each(Body body) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) body(i);
  }

  static MOE_DEVICE bool is_expert(int i) { return Row::within(i, 0, kExperts); }

  static MOE_DEVICE float cap_slope(BackwardArguments const& args, float z) {
    if (!Rule::kSoftcap) return 1.f;
    float tanh = z / args.weighting.softcap;
    return (1.f - tanh) * (1.f + tanh);
  }

  // Fills `d_shares`, and returns one over the number of real tokens.
  static MOE_DEVICE float prepare_losses(BackwardArguments const& args, Shared& shared) {
    float slots = 0.f;
    each([&](int i) { slots += is_expert(i) ? float(args.counts[Row::column(i)]) : 0.f; });
    slots = fmaxf(Row::sum(slots), 1.f);
    float per_token = K / slots, per_count = args.d_balance ? *args.d_balance * kExperts / slots : 0.f;
    for (int e = threadIdx.x; e < Row::kColumns; e += kThreads) {
      float d_share = e >= kExperts ? 0.f : per_count * args.counts[e] + (args.d_shares ? args.d_shares[e] : 0.f);
      shared.d_shares[e] = d_share * per_token;
    }
    return per_token;
  }

  static MOE_DEVICE Chosen load_chosen(BackwardArguments const& args, int64_t token) {
    Chosen slots;
    MOE_UNROLL
    for (int j = 0; j < Slots::kValues; ++j) {
      int64_t at = token * K + least(Slots::column(j), K - 1);
      slots.ids[j] = static_cast<int const*>(args.ids)[args.weighting.int64_ids ? 2 * at : at];
      slots.logits[j] = args.saved[args.dense ? token * kExperts + slots.ids[j] : at];
      slots.d_weights[j] = args.d_weights && Slots::within(j, 0, K) ? args.d_weights[at] * args.weighting.scale : 0.f;
    }
    return slots;
  }

  // Adds each weight's gradient to its expert's place in `chosen`, and returns that of the log of the denominator.
  static MOE_DEVICE float scatter_weights(BackwardArguments const& args, Chosen const& slots,
                                          OnlineSoftmax const& softmax, float* chosen) {
    if (!args.d_weights) return 0.f;
    float weights[Slots::kValues], mean = 0.f;
    weigh<Score, Slots, K>(slots.logits, largest<Slots, K>(slots.logits), weights, args.weighting.renormalize, softmax);
    MOE_UNROLL
    for (int j = 0; j < Slots::kValues; ++j) mean += weights[j] * slots.d_weights[j];
    mean = Slots::sum(mean);
    MOE_UNROLL
    for (int j = 0; j < Slots::kValues; ++j) {
      float z = slots.logits[j], d_log = weights[j] * (slots.d_weights[j] - (args.weighting.renormalize ? mean : 0.f));
      // Ids repeat only if replayed so.
      if (Slots::within(j, 0, K)) atomicAdd(&chosen[slots.ids[j]], d_log * Score::log_slope(z) * cap_slope(args, z));
    }
    __syncwarp();
    return -mean;
  }

  // A share is a score over the row's sum of scores. Overwrites `terms`, the softmax's numerators.
  static MOE_DEVICE void add_shares(float const (&z)[N], float (&terms)[N], OnlineSoftmax const& softmax,
                                    float const* d_shares, float (&gradient)[N]) {
    float sum = 0.f, mean = 0.f;
    each([&](int i) {
      if (!Score::kNeedsRow) terms[i] = Score::scaled(z[i], softmax.max);
      sum += terms[i];
      mean += terms[i] * d_shares[Row::column(i)];
    });
    float factor = reciprocal(Row::sum(sum));
    mean = Row::sum(mean) * factor;
    each([&](int i) { gradient[i] += terms[i] * factor * Score::log_slope(z[i]) * (d_shares[Row::column(i)] - mean); });
  }
};

template <class Rule>
__global__ void __launch_bounds__(BackwardKernel<Rule>::kThreads)
    backward_kernel(__grid_constant__ BackwardArguments const args) {
  extern __shared__ __align__(16) char shared[];
  BackwardKernel<Rule>::run(args, *reinterpret_cast<typename BackwardKernel<Rule>::Shared*>(shared));
}

template <class Rule>
cudaError_t launch_backward(Queue queue, BackwardArguments const& args, Residency const& schedule) {
  using Kernel = BackwardKernel<Rule>;
  int ctas = Kernel::Scheduler::ctas(Kernel::grid(args), schedule.ctas);
  return launch<backward_kernel<Rule>>({ctas, Kernel::kThreads, sizeof(typename Kernel::Shared)}, queue, args);
}

}  // namespace moe_gate
