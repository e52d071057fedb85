// The backward pass over chosen blocks. Its steps are the dense kernel's. A step's gradient of the queries is a part,
// and a block's gradients are added to float32 sums once the CTA leaves the block. The sums are those of one chunk's
// planes, and are rounded after a plane's last chunk.
#pragma once

#include "attention/backward/rows.cuh"
#include "attention/backward/step.cuh"
#include "attention/blocks/labels.cuh"
#include "attention/blocks/parts.cuh"

namespace moe_gate::attention::blocks {

using backward::kMathWarps;

struct TermsArguments {
  HeadTensor out, d_out;
  float const* lse;    // [batch, heads, length]
  float const* d_lse;  // may be null
  float* lse_log2;     // [batch, length, heads], so that a slot's rows lie together
  float* delta;        // likewise: a row's sum of d_out * out, less its d_lse
};

struct BackwardArguments {
  Section section;
  HeadTensor d_out;
  float const* lse_log2;
  float const* delta;
  void* d_q;  // as q, contiguous, and so on
  void* d_k;
  void* d_v;
  float* k_sums;  // [planes of a chunk, keys, head_dim], zero before and after a plane's chunks
  float* v_sums;
  int* turns;  // [CTAs, kMathWarps], zero before the first chunk; null unless deterministic
};

template <class Config>
struct BackwardOperands : backward::StepSizes<Config> {
  using Sizes = backward::StepSizes<Config>;
  typename Sizes::Keys k[Config::kKeyStages], v[Config::kValueStages];
  typename Sizes::Queries q[Config::kQueryStages], d_out[Config::kQueryStages];
  StoreStaging d_scores[2][Config::kBlockQueries / 64][kMathWarps];
  float lse_log2[Config::kQueryStages][Config::kBlockQueries], delta[Config::kQueryStages][Config::kBlockQueries];
};

template <class Config>
struct alignas(1024) BackwardStorage : BackwardOperands<Config>, Feed<Config> {};

template <class Config>
class BackwardMainloop : public backward::Steps<Config, BackwardStorage<Config>, BackwardMainloop<Config>> {
  using Sizes = BackwardStorage<Config>;
  using Steps = backward::Steps<Config, Sizes, BackwardMainloop>;
  using Steps::kKeys, Steps::kQueries, Steps::storage_, Steps::warpgroup_, Steps::steps_, Steps::tiles_;
  friend Steps;
  static_assert(kQueries == 64 && Sizes::kPieces == backward::kWarpgroups && Config::kValueStages == 1);

 public:
  MOE_DEVICE BackwardMainloop(Params<BackwardArguments> const& params, Sizes& storage, int warpgroup)
      : Steps(storage, warpgroup), params_(params) {}

  MOE_DEVICE void run() {
    for (;; ++tiles_) {
      storage_.q_ring.wait(at_);
      if (agreed(storage_.steps[at_.stage()].rows == 0)) return;
      int used = storage_.spans[at_.stage()][0].keys;
      typename Steps::Gradients sums;
      this->receive_keys([=] { return used; });
      MOE_NO_UNROLL
      for (bool is_last = false; !is_last; at_.advance(Config::kQueryStages), ++steps_) {
        storage_.q_ring.wait(at_);
        step_ = storage_.steps[at_.stage()];
        is_last = agreed(step_.is_last);
        this->step(!is_last, sums);
      }
      add_to_sums(sums, used);
      storage_.k_ring.template release<1>(this->k_at());
    }
  }

 private:
  // A step's gradient of the result comes with its queries.
  MOE_DEVICE RuntimeCursor q_at() const { return at_; }
  MOE_DEVICE RuntimeCursor d_out_at() const { return at_; }
  MOE_DEVICE void wait_for_d_out() const {}
  MOE_DEVICE void release_d_out() const {}
  MOE_DEVICE float scale_log2() const { return params_.scale_log2; }

  MOE_DEVICE auto mask_of(int /*steps_left*/) const {
    bool is_partial = false;
    MOE_UNROLL
    for (int i = 0; i < kQueries; i += 32) {
      Span span = storage_.spans[at_.stage()][i + threadIdx.x % 32];
      is_partial |= span.end - span.begin < kKeys;
    }
    return [this, masked = agreed(is_partial)](typename Steps::Scores& scores) {
      if (!masked) return;
      MOE_UNROLL
      for (int i = 0; i < kQueries / 2; ++i) {
        Span span = storage_.spans[at_.stage()][i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
        int key = row_of_thread(half_of(i)) % kKeys;
        scores[i] = key >= span.begin && key < span.end ? scores[i] : -INFINITY;
      }
    };
  }

  MOE_DEVICE void send(typename Steps::Piece& d_q) const {
    Section const& section = params_.chunk.section;
    pin(d_q);
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      int row = row_of_thread(half) % 64, column = warpgroup_ * Sizes::kPieceColumns;
      if (row < step_.rows) store_part<Config>(section, step_.first_row + row, column, d_q, half, section.scale);
    }
  }

  // Only the order in which neighbouring CTAs add to a block that they share can vary between runs. In a deterministic
  // launch each warp waits for its twin in the previous CTA, for which that block is the first.
  MOE_DEVICE void add_to_sums(typename Steps::Gradients const& sums, int used) const {
    BackwardArguments const& args = params_.args;
    Block const block = storage_.blocks[this->k_at().stage()];
    int volatile* own = args.turns + blockIdx.x * kMathWarps + first_row_of_warp() / 16;
    int turn = args.section.first_chunk + params_.chunk.number;
    if (args.turns && agreed(block.goes_on)) {
      while (agreed(own[-kMathWarps] <= turn)) {
      }
      __threadfence();
    }
    add(sums.k, args.section.scale, args.k_sums, args.section.k.head_dim, block.label, used);
    add(sums.v, 1.f, args.v_sums, args.section.v.head_dim, block.label, used);
    if (args.turns && tiles_ == 0) {
      __threadfence();
      __syncwarp();
      if (threadIdx.x % 32 == 0) *own = turn + 1;
    }
  }

  template <int Values>
  MOE_DEVICE void add(float const (&sums)[Values], float scale, float* total, int head_dim, int label, int used) const {
    int column = this->template first_column<2 * Values>();
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      int key = row_of_thread(half) % kKeys, columns = key < used ? head_dim - column : 0;
      float2* target = reinterpret_cast<float2*>(total + int64_t(label + key) * head_dim + column) + threadIdx.x % 4;
      MOE_UNROLL
      for (int i = 0; i < Values / 4; ++i) {
        if (8 * i >= columns) break;
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
                     :
                     : "l"(target + 4 * i), "f"(sums[4 * i + 2 * half] * scale), "f"(sums[4 * i + 2 * half + 1] * scale)
                     : "memory");
      }
      __syncwarp();
    }
  }

  Params<BackwardArguments> const& params_;
  RuntimeCursor at_;
  Step step_;
};

template <class Config>
__global__ void __launch_bounds__(backward::kThreads, 1)
    block_backward_kernel(__grid_constant__ Params<BackwardArguments> const params) {
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<BackwardStorage<Config>*>(shared);
  int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) storage.initialize(32 * kMathWarps);
  if (threadIdx.x == 32) prefetch_map(params.k), prefetch_map(params.v);
  __syncthreads();
  wait_for_previous_kernel();

  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce<Config>(params, storage, [&](GatheredRow const& row, int stage) {
      BackwardArguments const& args = params.args;
      int index = (row.query.batch * args.d_out.length + row.query.position) * args.d_out.heads + row.head;
      row.copy(args.d_out, storage.d_out[stage]);
      row.copy(args.lse_log2 + index, storage.lse_log2[stage]);
      row.copy(args.delta + index, storage.delta[stage]);
    });
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    BackwardMainloop<Config>(params, storage, warpgroup - 1).run();
  }
}

template <class Config>
__global__ void __launch_bounds__(kRowThreads) terms_kernel(__grid_constant__ TermsArguments const args) {
  backward::QueryRow row(args.out);
  wait_for_previous_kernel();
  float delta = row.delta<Config>(args.out, args.d_out, row.batch < args.out.batch);
  if (row.batch >= args.out.batch || backward::QueryRow::Lanes::lane() > 0) return;
  int in_lse = (row.batch * args.out.heads + row.head) * args.out.length + row.position;
  args.lse_log2[row.index] = args.lse[in_lse] * kLog2E;
  args.delta[row.index] = args.d_lse ? delta - args.d_lse[in_lse] : delta;
}

template <class Config>
__global__ void __launch_bounds__(kRowThreads)
    add_parts_kernel(__grid_constant__ Params<BackwardArguments> const params) {
  PartSum<Config> sum(params.chunk);
  wait_for_previous_kernel();
  if (!sum.exists()) return;
  sum.add_all([](auto const&, auto&) { return 1.f; });
  sum.store(params.args.d_q, params.args.section.q.head_dim, 1.f);
}

// Moves the sums of a chunk's finished planes to the gradients, and leaves zeros. A thread takes four of each, so
// that a warp reads and clears whole sectors.
template <class Config>
__global__ void __launch_bounds__(kRowThreads)
    round_sums_kernel(__grid_constant__ Params<BackwardArguments> const params) {
  BackwardArguments const& args = params.args;
  HeadTensor const& k = args.section.k;
  Cell cell(Config::kHeadDim / 4);
  wait_for_previous_kernel();
  if (cell.row >= params.chunk.finished_planes * k.length) return;

  Place key = params.chunk.key(cell.row);
  int64_t row = (int64_t(key.batch) * k.length + key.position) * k.heads + key.key_head;
  float* totals[] = {args.k_sums, args.v_sums};
  void* gradients[] = {args.d_k, args.d_v};
  int widths[] = {k.head_dim / 4, args.section.v.head_dim / 4};
  auto place = [&](int i) { return reinterpret_cast<float4*>(totals[i]) + cell.row * widths[i] + cell.column; };
  float4 sums[2];
  MOE_UNROLL
  for (int i = 0; i < 2; ++i) sums[i] = cell.column < widths[i] ? __ldcg(place(i)) : float4{};
  MOE_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (cell.column >= widths[i]) continue;
    static_cast<uint2*>(gradients[i])[row * widths[i] + cell.column] = {
        encode_pair<Config::kDtype>(sums[i].x, sums[i].y), encode_pair<Config::kDtype>(sums[i].z, sums[i].w)};
    *place(i) = {};
  }
}

template <class Config>
cudaError_t launch_terms(Queue queue, TermsArguments const& args) {
  return launch<terms_kernel<Config>>(backward::QueryRow::geometry(args.out), queue, args);
}

template <class Config>
cudaError_t launch_backward(Queue queue, BackwardArguments const& args) {
  constexpr int kBytes = sizeof(BackwardStorage<Config>);
  static_assert(kBytes <= 227 * 1024);
  return for_each_chunk<Config>(args, [&](Params<BackwardArguments> const& params, dim3 ctas) {
    MOE_TRY(launch<block_backward_kernel<Config>>({ctas, backward::kThreads, kBytes}, queue, params));
    MOE_TRY(launch<add_parts_kernel<Config>>(PartSum<Config>::geometry(params.chunk), queue, params));
    int keys = params.chunk.finished_planes * args.section.k.length;
    if (keys == 0) return cudaSuccess;
    return launch<round_sums_kernel<Config>>(Cell::geometry(keys, Config::kHeadDim / 4), queue, params);
  });
}

}  // namespace moe_gate::attention::blocks
