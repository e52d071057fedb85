// The forward pass over chosen blocks. Each of three warpgroups takes 64 rows of a step through both GEMMs and the
// softmax in turn, so the tensor cores work for one while the others do the rest.
#pragma once

#include "attention/blocks/labels.cuh"
#include "attention/blocks/parts.cuh"
#include "attention/softmax.cuh"

namespace moe_gate::attention::blocks {

struct ForwardArguments {
  Section section;
  void* out;           // [batch, length, heads, value_dim], contiguous
  float* lse;          // [batch, heads, length]
  float* part_lse;     // [rows of a chunk]
  float const* sinks;  // [heads]; may be null
};

template <class Config>
struct ForwardOperands {
  using Queries = Operand<Config::kBlockQueries, Config::kHeadDim>;
  using Keys = Operand<Config::kBlockKeys, Config::kHeadDim>;
  Queries q[Config::kQueryStages];
  Keys k[Config::kKeyStages], v[Config::kValueStages];
};

template <class Config>
struct alignas(1024) ForwardStorage : ForwardOperands<Config>, Feed<Config> {};

template <class Config>
class ForwardMainloop {
  using Sizes = ForwardStorage<Config>;
  using Row = AccumulatorRow<Config::kBlockKeys>;
  static constexpr int kKeySlab = Sizes::Keys::kSlabBytes, kClearBarriers = 1;

 public:
  MOE_DEVICE ForwardMainloop(Params<ForwardArguments> const& params, Sizes& storage, int warpgroup)
      : params_(params), storage_(storage), warpgroup_(warpgroup), first_row_(64 * warpgroup) {}

  MOE_DEVICE void run() {
    for (bool is_first = true;; at_.advance(Config::kQueryStages)) {
      storage_.q_ring.wait(at_);
      Step const step = storage_.steps[at_.stage()];
      if (agreed(step.rows == 0)) return;
      storage_.k_ring.wait(k_at());
      storage_.v_ring.wait(v_at());
      if (agreed(first_row_ < step.rows)) {
        if (is_first) clear_unused_values();
        attend(step);
      } else {
        release_operands(step);
      }
      // The next step begins with the first warpgroup that this one leaves idle, so short steps overlap.
      first_row_ -= 64 * ceil_div(step.rows, 64);
      if (first_row_ < 0) first_row_ += Config::kBlockQueries;
      is_first = agreed(step.is_last);
      if (!is_first) continue;
      storage_.v_ring.release(v_at());
      ++blocks_;
    }
  }

 private:
  MOE_DEVICE void clear_unused_values() {
    int used = storage_.spans[at_.stage()][0].keys;
    if (agreed(used == Config::kBlockKeys)) return;
    storage_.v[v_at().stage()].clear_from(used);
    publish_zeros(kClearBarriers + warpgroup_);
  }

  MOE_DEVICE void attend(Step const& step) {
    float scores[2 * Row::kValues];
    uint64_t q = advanced(stage_descriptor(storage_.q, at_.stage()), first_row_ * kTileRowBytes);
    uint64_t k = stage_descriptor(storage_.k, k_at().stage());
    start_product<Config::kDtype, Sizes::Keys::kSlabs>(q, Sizes::Queries::kSlabBytes, k, kKeySlab, scores);
    Span spans[] = {storage_.spans[at_.stage()][own_row(0)], storage_.spans[at_.stage()][own_row(1)]};
    bool masked = agreed(least(spans[0].end - spans[0].begin, spans[1].end - spans[1].begin) < Config::kBlockKeys);
    wgmma_wait<0>();
    pin(scores);
    release_operands(step);
    if (masked) {
      MOE_UNROLL
      for (int half = 0; half < 2; ++half) mask_row(scores, half, spans[half].begin, spans[half].end);
    }

    ScaledExponent exponent{params_.scale_log2};
    OnlineSoftmax softmax[2];
    uint32_t probabilities[Row::kValues];
    float unused[2], sums[Config::kHeadDim / 2] = {};
    exponentiate(scores, softmax, unused, exponent);
    encode_pairs<Config::kDtype>(scores, probabilities);
    start_chained_product<Config::kDtype>(probabilities, stage_descriptor(storage_.v, v_at().stage()), kKeySlab, sums);
    float factors[2];
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      softmax[half].template finish<Row>();
      factors[half] = softmax[half].sum == 0.f ? 0.f : reciprocal(softmax[half].sum);
      float lse = softmax[half].log_sum_exp(exponent);
      int row = own_row(half);
      if (row < step.rows && Row::lane() == 0) params_.args.part_lse[step.first_row + row] = lse;
    }
    wgmma_wait<0>();
    pin(sums), pin(probabilities);
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      int row = own_row(half);
      if (row < step.rows)
        store_part<Config>(params_.chunk.section, step.first_row + row, 0, sums, half, factors[half]);
    }
  }

  // Those of the first GEMM.
  MOE_DEVICE void release_operands(Step const& step) {
    storage_.q_ring.template release<1>(at_);
    if (step.is_last) storage_.k_ring.template release<1>(k_at());
  }

  MOE_DEVICE int own_row(int half) const { return first_row_ + row_of_thread(half) % 64; }
  MOE_DEVICE Cursor<Config::kKeyStages> k_at() const { return {blocks_}; }
  MOE_DEVICE Cursor<Config::kValueStages> v_at() const { return {blocks_}; }

  Params<ForwardArguments> const& params_;
  Sizes& storage_;
  int warpgroup_, first_row_;
  unsigned blocks_ = 0;
  RuntimeCursor at_;
};

template <class Config>
constexpr int kForwardThreads = 128 + 2 * Config::kBlockQueries;

template <class Config>
__global__ void __launch_bounds__(kForwardThreads<Config>, 1)
    block_forward_kernel(__grid_constant__ Params<ForwardArguments> const params) {
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<ForwardStorage<Config>*>(shared);
  int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) storage.initialize(kForwardThreads<Config> - 128);
  if (threadIdx.x == 32) prefetch_map(params.k), prefetch_map(params.v);
  __syncthreads();
  wait_for_previous_kernel();
  if (warpgroup == 0) produce<Config>(params, storage, [](GatheredRow const&, int) {});
  else ForwardMainloop<Config>(params, storage, warpgroup - 1).run();
}

// A part's weight is the softmax of the parts' log-sum-exps and the sink. A row without any gets zeros.
template <class Config>
__global__ void __launch_bounds__(kRowThreads)
    merge_parts_kernel(__grid_constant__ Params<ForwardArguments> const params) {
  ForwardArguments const& args = params.args;
  Section const& section = args.section;
  PartSum<Config> sum(params.chunk);
  wait_for_previous_kernel();
  if (!sum.exists()) return;

  Place query = sum.query();
  OnlineSoftmax softmax;
  if (args.sinks && sequence_of(section, query).exists) softmax = {args.sinks[sum.head()], 1.f};
  sum.add_all([&](auto const& rows, auto& weights) {
    float lse[PartSum<Config>::kBatch];
    MOE_UNROLL
    for (int i = 0; i < PartSum<Config>::kBatch; ++i) lse[i] = rows[i] < 0 ? -INFINITY : args.part_lse[rows[i]];
    return softmax.update<StridedRow<1, 1>>(lse, [&](int i, float term) { weights[i] = term; });
  });
  sum.store(args.out, section.v.head_dim, softmax.sum == 0.f ? 0.f : reciprocal(softmax.sum));
  int in_lse = (query.batch * section.q.heads + sum.head()) * section.q.length + query.position;
  if (sum.pack() == 0) args.lse[in_lse] = softmax.log_sum_exp();
}

template <class Config>
cudaError_t launch_forward(Queue queue, ForwardArguments const& args) {
  constexpr int kBytes = sizeof(ForwardStorage<Config>);
  static_assert(kBytes <= 227 * 1024);
  return for_each_chunk<Config>(args, [&](Params<ForwardArguments> const& params, dim3 ctas) {
    MOE_TRY(launch<block_forward_kernel<Config>>({ctas, kForwardThreads<Config>, kBytes}, queue, params));
    return launch<merge_parts_kernel<Config>>(PartSum<Config>::geometry(params.chunk), queue, params);
  });
}

}  // namespace moe_gate::attention::blocks
