// The steps of a dense tile: every block of queries that sees its keys, in each head of the pack.
#pragma once

#include "attention/backward/storage.cuh"

namespace moe_gate::attention::backward {

template <class Config>
class Mainloop : public Steps<Config, Storage<Config>, Mainloop<Config>> {
  using Sizes = Storage<Config>;
  using Base = Steps<Config, Sizes, Mainloop>;
  using Base::kKeys, Base::kQueries, Base::storage_, Base::warpgroup_, Base::steps_, Base::tiles_;
  using typename Base::Gradients, typename Base::Piece, typename Base::Scores;
  friend Base;

 public:
  MOE_DEVICE Mainloop(Params const& params, Sizes& storage, int warpgroup)
      : Base(storage, warpgroup), params_(params) {}

  MOE_DEVICE void run() {
    for (;; work_at_.advance()) {
      storage_.work_ring.wait(work_at_);
      if (agreed(work().key_rows == 0)) return;
      Gradients sums;
      if (agreed(work().begin < work().end)) run_steps(sums);
      store(sums.k, params_.args.scale, params_.args.d_k, params_.args.k.head_dim);
      store(sums.v, 1.f, params_.args.d_v, params_.args.v.head_dim);
      storage_.work_ring.template release<1>(work_at_);
    }
  }

 private:
  MOE_DEVICE void run_steps(Gradients& sums) {
    this->receive_keys([&] { return work().keys; });
    // Steps count down to 0. Only the last block of queries, which comes first, can reach past the sequence.
    int whole_steps = (work().queries / kQueries - work().begin) * params_.pack.value;
    MOE_NO_UNROLL
    for (int left = (work().end - work().begin) * params_.pack.value - 1; agreed(left >= 0); --left, ++steps_) {
      storage_.q_ring.wait(q_at());
      if (agreed(left >= whole_steps)) clear_unused_queries();
      this->step(left, sums);
    }
    storage_.k_ring.release(this->k_at());
    ++tiles_;
  }

  // Such rows have zeros for lse and delta too, so they need no mask: P is at most 1, and dS is 0.
  MOE_DEVICE void clear_unused_queries() {
    int used = work().queries % kQueries;
    wait_for_d_out();
    storage_.q[q_at().stage()].clear_from(used);
    storage_.d_out[d_out_at().stage()].clear_from(used);
    publish_zeros(Base::kClearBarriers + warpgroup_);
  }

  MOE_DEVICE auto mask_of(int steps_left) const {
    int block = work().begin + steps_left / params_.pack;
    return [this, block, masked = agreed((block < work().clear_begin) | (block >= work().clear_end))](Scores& scores) {
      if (!masked) return;
      MOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        int key = row_of_thread(half) % kKeys, begin = work().diagonal + key - block * kQueries;
        mask_row(scores, half, begin, key < work().keys ? begin + params_.args.window : 0);
      }
    };
  }

  // Hands a finished piece to the thread that adds it to the sums.
  MOE_DEVICE void send(Piece& d_q) {
    pin(d_q);
    Barrier& full = storage_.d_q_ring[warpgroup_].acquire(d_q_at_);
    int row = row_of_thread(0) % 64;
    unsigned position = work().first_query + row;
    MOE_UNROLL
    for (int i = 0; i < kTileDepth / 2; i += 2) {
      float* target = storage_.d_q[warpgroup_][row + 8 * half_of(i)] + threadIdx.x % 4 * 2;
      *reinterpret_cast<float2*>(target + SumsLayout::column(position % 4, i / 4)) = {d_q[i], d_q[i + 1]};
    }
    fence_async_reads();
    __syncwarp();
    if (threadIdx.x % 32 == 0) full.arrive();
    d_q_at_.advance();
  }

  // Rows that are not in use get zeros, even beside a query that is NaN.
  template <int Values>
  MOE_DEVICE void store(float (&sums)[Values], float scale, void* gradient, int head_dim) const {
    Arguments const& args = params_.args;
    MOE_UNROLL
    for (int i = 0; i < Values; ++i) sums[i] = row_of_thread(half_of(i)) % kKeys < work().keys ? sums[i] * scale : 0.f;
    int column = this->template first_column<2 * Values>(), first = first_row_of_warp() % kKeys;
    int packs = params_.ragged.rows.value, pack = work().head / params_.pack;
    store_tile<Config::kDtype>(sums, head_dim - column, this->own_scores(0), [&](int row) {
      int64_t position = int64_t(work().batch) * args.k.length + work().first_key + first + row;
      return RowTarget{static_cast<uint16_t*>(gradient) + (position * packs + pack) * head_dim + column,
                       first + row < work().key_rows};
    });
  }

  MOE_DEVICE void wait_for_d_out() const { storage_.d_out_ring.wait(d_out_at()); }
  MOE_DEVICE void release_d_out() const { storage_.d_out_ring.release(d_out_at()); }
  MOE_DEVICE float scale_log2() const { return params_.scale_log2; }

  // It stays in shared memory and is read where needed, since registers are scarce.
  MOE_DEVICE Work const& work() const { return storage_.work[work_at_.stage()]; }
  MOE_DEVICE Cursor<Sizes::kQueryStages> q_at() const { return {steps_}; }
  MOE_DEVICE Cursor<Config::kOutStages> d_out_at() const { return {steps_}; }

  Params const& params_;
  Cursor<2> work_at_;
  Cursor<1> d_q_at_;
};

}  // namespace moe_gate::attention::backward
