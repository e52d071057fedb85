// One warpgroup's 64 queries against each tile's blocks of keys, from the last block to the first.
//
// The exponentials take half as long as the two GEMMs, and hide behind them in two ways. A warpgroup starts a block's
// scores together with the previous block's P V, and takes the softmax while the second runs. And warpgroups start
// their GEMMs in ping-pong order, so that the tensor cores work for one while the others are at their softmax.
#pragma once

#include "attention/softmax.cuh"
#include "attention/storage.cuh"
#include "common/ping_pong.cuh"
#include "common/wgmma_chain.cuh"

namespace moe_gate::attention {

// A thread's part of two rows of the result, before the division by each softmax's sum.
template <int ValueDim>
struct Attended {
  float sums[ValueDim / 2] = {};
  OnlineSoftmax softmax[2];
};

template <class Config>
class Mainloop {
  using Sizes = Storage<Config>;
  using Result = Attended<Config::kValueDim>;
  using Row = AccumulatorRow<Config::kBlockKeys>;
  using Scores = float[2 * Row::kValues];
  using Probabilities = uint32_t[Row::kValues];
  static constexpr int kPingPongBarriers = 1, kClearBarriers = kPingPongBarriers + Config::kWarpgroups;

 public:
  MOE_DEVICE Mainloop(Params const& params, Sizes& storage, int warpgroup)
      : params_(params), storage_(storage), warpgroup_(warpgroup), turns_(warpgroup) {}

  // Calls store(work, result) for each of the CTA's tiles.
  template <class Store>
  MOE_DEVICE void run(Store store) {
    for (;;) {
      storage_.work_ring.wait(work_at_);
      if (agreed(work().queries == 0)) return;
      if (has_keys()) {
        run_chain(store);
      } else {
        store(take_work(), Result{});
      }
    }
  }

 private:
  // Consecutive tiles that have keys make one stream of steps, so that the tensor cores do not idle between them.
  template <class Store>
  MOE_DEVICE void run_chain(Store store) {
    Probabilities probabilities;
    Result result;
    first_step(probabilities, result);
    for (;;) {
      later_steps(probabilities, result);
      Work const finished = take_work();
      storage_.work_ring.wait(work_at_);
      if (!has_keys()) {
        start_values(probabilities, result);
        finish_values(probabilities, result);
        return store(finished, completed(result));
      }
      OnlineSoftmax next[2];
      float unused[2];
      storage_.q_ring.wait(q_at_);
      overlap<true>(work().end - 1, probabilities, result, next, unused);
      store(finished, completed(result));
      result = {{}, {next[0], next[1]}};
      clear_unused_values();
    }
  }

  MOE_DEVICE void first_step(Probabilities& probabilities, Result& result) {
    Scores scores;
    float unused[2];
    storage_.q_ring.wait(q_at_);
    storage_.k_ring.wait(at_);
    start_scores(scores);
    finish_scores<0>(scores);
    mask(work().end - 1, scores);
    exponentiate(scores, result.softmax, unused, {params_.scale_log2});
    encode_pairs<Config::kDtype>(scores, probabilities);
    at_.advance();
    clear_unused_values();
  }

  // Separate loops, because a branch around the mask would make the compiler copy the scores.
  MOE_DEVICE void later_steps(Probabilities& probabilities, Result& result) {
    int block = work().end - 2;
    MOE_NO_UNROLL
    for (int stop = work().clear_end; block >= stop; --block) step<true>(block, probabilities, result);
    MOE_NO_UNROLL
    for (int stop = work().clear_begin; block >= stop; --block) step<false>(block, probabilities, result);
    MOE_NO_UNROLL
    for (int stop = work().begin; block >= stop; --block) step<true>(block, probabilities, result);
    storage_.q_ring.release(q_at_);
    q_at_.advance();
  }

  template <bool Masked>
  MOE_DEVICE void step(int block, Probabilities& probabilities, Result& result) {
    float rescale[2];
    overlap<Masked>(block, probabilities, result, result.softmax, rescale);
    MOE_UNROLL
    for (int i = 0; i < Config::kValueDim / 2; ++i) result.sums[i] *= rescale[half_of(i)];
  }

  // Adds the previous block's P V to `result`, and replaces its probabilities with this block's.
  template <bool Masked>
  MOE_DEVICE void overlap(int block, Probabilities& probabilities, Result& result, OnlineSoftmax (&softmax)[2],
                          float (&rescale)[2]) {
    Scores scores;
    storage_.k_ring.wait(at_);
    turns_.await_turn();
    start_scores(scores);
    start_values(probabilities, result);
    turns_.end_turn();
    finish_scores<1>(scores);
    if constexpr (Masked) mask(block, scores);
    exponentiate(scores, softmax, rescale, {params_.scale_log2});
    pin(scores);
    // This passes at once. Its branch keeps ptxas from lifting the wait for P V above the exponentials.
    storage_.v_ring.wait(at_.previous());
    finish_values(probabilities, result);
    encode_pairs<Config::kDtype>(scores, probabilities);
    at_.advance();
  }

  // After a tile's first step, whose block alone can reach past the sequence's keys.
  MOE_DEVICE void clear_unused_values() {
    int used = work().keys - (work().end - 1) * Config::kBlockKeys;
    if (agreed(used >= Config::kBlockKeys)) return;
    storage_.v_ring.wait(at_.previous());
    storage_.v[at_.previous().stage()].clear_from(used);
    publish_zeros(kClearBarriers + warpgroup_);
  }

  MOE_DEVICE void mask(int block, Scores& scores) const {
    int first = block * Config::kBlockKeys;
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      int reach = work().reach + row_of_thread(half) / params_.pack;
      mask_row(scores, half, reach - params_.args.window - first, least(reach, work().keys) - first);
    }
  }

  // It stays in shared memory and is read where needed, since registers are scarce.
  MOE_DEVICE Work const& work() const { return storage_.work[work_at_.stage()]; }
  MOE_DEVICE bool has_keys() const { return agreed(work().begin < work().end); }

  MOE_DEVICE Work take_work() {
    Work copy = work();
    __syncwarp();
    storage_.work_ring.release(work_at_);
    work_at_.advance();
    return copy;
  }

  static MOE_DEVICE Result const& completed(Result& result) {
    for (OnlineSoftmax& softmax : result.softmax) softmax.template finish<Row>();
    return result;
  }

  MOE_DEVICE void start_scores(Scores& scores) {
    uint64_t q = advanced(tile_descriptor(storage_.q),
                          q_at_.stage() * int(sizeof(storage_.q[0])) + warpgroup_ * 64 * kTileRowBytes);
    uint64_t k = stage_descriptor(storage_.k, at_.stage());
    start_product<Config::kDtype, Sizes::Keys::kSlabs>(q, Sizes::Queries::kSlabBytes, k, Sizes::Keys::kSlabBytes,
                                                       scores);
  }

  template <int LaterProducts>
  MOE_DEVICE void finish_scores(Scores& scores) {
    wgmma_wait<LaterProducts>();
    pin(scores);
    storage_.k_ring.release(at_);
  }

  // Values lag one block behind keys.
  MOE_DEVICE void start_values(Probabilities& probabilities, Result& result) {
    storage_.v_ring.wait(at_.previous());
    uint64_t v = stage_descriptor(storage_.v, at_.previous().stage());
    start_chained_product<Config::kDtype>(probabilities, v, Sizes::Values::kSlabBytes, result.sums);
  }

  MOE_DEVICE void finish_values(Probabilities& probabilities, Result& result) {
    wgmma_wait<0>();
    pin(result.sums);
    pin(probabilities);
    storage_.v_ring.release(at_.previous());
  }

  Params const& params_;
  Sizes& storage_;
  int warpgroup_;
  PingPong<Config::kWarpgroups, kPingPongBarriers> turns_;
  Cursor<2> work_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kStages> at_;
};

}  // namespace moe_gate::attention
