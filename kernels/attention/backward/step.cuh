// One warpgroup's 64 keys against each step's block of queries. Scores are held transposed, keys by queries, so that
// two of the five GEMMs take them straight from registers:
//
//   S = K Q^T      P = exp(scale S - lse)     dV += P dO
//   dP = V dO^T    dS = P (dP - delta)        dK += dS Q      dQ = dS^T K
//
// dQ sums over all keys of the tile, so the warpgroups exchange dS through shared memory, and each makes some pieces.
#pragma once

#include "attention/mask.cuh"
#include "attention/operands.cuh"
#include "common/pipeline.cuh"
#include "common/tile_store.cuh"

namespace moe_gate::attention::backward {

constexpr int kWarpgroups = 2, kMathWarps = 4 * kWarpgroups, kThreads = 128 * (kWarpgroups + 1);

template <class Config>
struct StepSizes {
  static constexpr int kQueries = Config::kBlockQueries;
  using Keys = Operand<Config::kBlockKeys, Config::kHeadDim>;
  using Values = Operand<Config::kBlockKeys, Config::kValueDim>;
  using Queries = Operand<kQueries, Config::kHeadDim>;
  using Outs = Operand<kQueries, Config::kValueDim>;

  // A step's gradient of the queries is made in pieces of [64, 64], which the warpgroups take in turn. If that is all
  // of it, each takes half of the columns.
  static constexpr int kPieceColumns = least(kQueries * Config::kHeadDim / 128, kTileDepth);
  static constexpr int kPieces = kQueries / 64 * Config::kHeadDim / kPieceColumns;
  static MOE_DEVICE int first_row_of(int piece) { return kQueries == 64 ? 0 : piece / Queries::kSlabs * 64; }
  static MOE_DEVICE int slab_of(int piece) { return kQueries == 64 ? piece : piece % Queries::kSlabs; }
};

// `Loop` derives from this. It says where a step's queries lie, what hides keys from them, and where dQ goes.
template <class Config, class Sizes, class Loop>
class Steps {
 protected:
  static constexpr int kQueries = Config::kBlockQueries, kKeys = Config::kBlockKeys;
  // Where a tile has only 64 keys, both warpgroups compute the same scores, and each keeps half of the columns. With
  // heads of 256, dK and dV of 64 keys would fill a warpgroup's registers.
  static constexpr int kSharers = 64 * kWarpgroups / kKeys;
  static constexpr int kKeyColumns = Config::kHeadDim / kSharers, kValueColumns = Config::kValueDim / kSharers;
  // With heads of 192 and 128, S and dP do not fit beside the gradients together.
  static constexpr bool kScoresInTurn = (kKeyColumns + kValueColumns) / 2 + kQueries > 192;
  // Narrow heads are bound by their arithmetic, which hides behind the other warpgroup's GEMMs if the two drift apart.
  // They can, if dK runs before the exchange. Otherwise dK is better used to hide the store of dQ.
  static constexpr bool kKeysFirst = Config::kHeadDim == 64;
  static constexpr int kKeySlab = Sizes::Keys::kSlabBytes, kQuerySlab = Sizes::Queries::kSlabBytes;
  static constexpr int kExchangeBarrier = 1, kClearBarriers = 2;
  using Scores = float[kQueries / 2];
  using Pairs = uint32_t[kQueries / 4];
  using Piece = float[Sizes::kPieceColumns / 2];

  struct Gradients {
    float k[kKeyColumns / 2] = {}, v[kValueColumns / 2] = {};
  };

  MOE_DEVICE Steps(Sizes& storage, int warpgroup) : storage_(storage), warpgroup_(warpgroup) {}

  // Waits for a tile's keys and values, of which the first `used()` are in use.
  template <class Used>
  MOE_DEVICE void receive_keys(Used used) {
    storage_.k_ring.wait(k_at());
    storage_.v_ring.wait(v_at());
    if (agreed(used() < kKeys)) {
      storage_.k[k_at().stage()].clear_from(used());
      storage_.v[0].clear_from(used());
      publish_zeros(kClearBarriers + warpgroup_);
    }
  }

  // The tile's last step, after which none are left, frees its values.
  MOE_DEVICE void step(int steps_left, Gradients& sums) {
    Pairs p, d_s;
    find_d_scores(steps_left, p, d_s, sums);
    use_d_scores(p, d_s, sums);
  }

  // Steps alternate between two buffers. Whoever has passed a step's exchange knows that the other is no longer read.
  MOE_DEVICE StoreStaging& own_scores(int slab) const {
    return storage_.d_scores[steps_ % 2][slab][first_row_of_warp() / 16];
  }

  template <int Columns>
  MOE_DEVICE int first_column() const {
    return kSharers == 1 ? 0 : warpgroup_ * Columns;
  }

  MOE_DEVICE Cursor<Config::kKeyStages> k_at() const { return {tiles_}; }
  MOE_DEVICE Cursor<1> v_at() const { return {tiles_}; }

  Sizes& storage_;
  int warpgroup_;
  unsigned tiles_ = 0, steps_ = 0;  // `tiles_` counts those that have steps

 private:
  // The first half of a step. It leaves dV running.
  MOE_DEVICE void find_d_scores(int steps_left, Pairs& p, Pairs& d_s, Gradients& sums) {
    Scores scores, d_scores;
    start_scores(storage_.k, k_at().stage(), queries(), scores);
    auto start_d_scores = [&] {
      loop().wait_for_d_out();
      start_scores(storage_.v, 0, d_out(), d_scores);
    };
    auto mask = loop().mask_of(steps_left);
    if constexpr (!kScoresInTurn) start_d_scores();
    wgmma_wait<!kScoresInTurn>();
    pin(scores);
    mask(scores);
    exponentiate(scores);
    if constexpr (kScoresInTurn) {
      encode_pairs<Config::kDtype>(scores, p);
      pin(p);
      start_d_scores();
      accumulate(p, d_out(), sums.v);
    } else {
      pin(scores);
      storage_.q_ring.wait(
          loop().q_at());  // Its branch keeps ptxas from lifting the wait for dP above the exponentials.
    }
    wgmma_wait<0>();
    pin(d_scores);
    if (steps_left == 0) storage_.v_ring.release(v_at());
    if constexpr (kScoresInTurn) pin(p), pin(sums.v), decode(p, scores);
    differentiate(scores, d_scores);
    encode_pairs<Config::kDtype>(d_scores, d_s);
    if constexpr (!kScoresInTurn) encode_pairs<Config::kDtype>(scores, p);
    share(d_s);
    if constexpr (!kScoresInTurn) accumulate(p, d_out(), sums.v);
  }

  MOE_DEVICE void use_d_scores(Pairs& p, Pairs& d_s, Gradients& sums) {
    Piece d_q;
    auto finish_keys = [&] {
      pin(d_s), pin(sums.k);
      storage_.q_ring.template release<1>(
          loop().q_at());  // Racecheck wants each reader of the row terms to arrive itself.
    };
    if constexpr (kKeysFirst) accumulate(d_s, queries(), sums.k);
    sync_threads<kExchangeBarrier>(128 * kWarpgroups);
    start_piece(warpgroup_, d_q);
    if constexpr (!kKeysFirst) accumulate(d_s, queries(), sums.k);
    wgmma_wait<1>();
    if constexpr (!kScoresInTurn) pin(p), pin(sums.v);
    loop().release_d_out();
    kKeysFirst ? finish_keys() : loop().send(d_q);
    wgmma_wait<0>();
    kKeysFirst ? loop().send(d_q) : finish_keys();
    if (Sizes::kPieces > kWarpgroups && agreed(kWarpgroups + warpgroup_ < Sizes::kPieces)) {
      start_piece(kWarpgroups + warpgroup_, d_q);
      wgmma_wait<0>();
      loop().send(d_q);
    }
  }

  // Starts scores = this warpgroup's keys or values, times a block of queries or of d_out.
  template <class Keys>
  MOE_DEVICE void start_scores(Keys const* stages, int stage, uint64_t rows, Scores& scores) const {
    uint64_t own = advanced(stage_descriptor(stages, stage), kSharers == 1 ? warpgroup_ * 64 * kTileRowBytes : 0);
    start_product<Config::kDtype, Keys::kSlabs>(own, kKeySlab, rows, kQuerySlab, scores);
  }

  // Calls use(i, term) with the term of each score's query.
  template <class Use>
  static MOE_DEVICE void for_each_query(float const (&terms)[kQueries], Use use) {
    MOE_UNROLL
    for (int i = 0; i < kQueries / 2; i += 4) {
      auto pair = *reinterpret_cast<Vector<2> const*>(terms + 2 * i + threadIdx.x % 4 * 2);
      MOE_UNROLL
      for (int j = 0; j < 4; ++j) use(i + j, pair.at[j % 2]);
    }
  }

  MOE_DEVICE void exponentiate(Scores& scores) const {
    for_each_query(storage_.lse_log2[loop().q_at().stage()],
                   [&](int i, float lse) { scores[i] = fast_exp2(__fmaf_rn(scores[i], loop().scale_log2(), -lse)); });
  }

  MOE_DEVICE void differentiate(Scores const& p, Scores& d_p) const {
    for_each_query(storage_.delta[loop().q_at().stage()],
                   [&](int i, float delta) { d_p[i] = p[i] * (d_p[i] - delta); });
  }

  static MOE_DEVICE void decode(Pairs const& pairs, Scores& scores) {
    MOE_UNROLL
    for (int i = 0; i < kQueries / 2; ++i) scores[i] = Codec<Config::kDtype>::decode(pairs[i / 2] >> i % 2 * 16);
  }

  // Starts sums += weights times this warpgroup's columns of a block of queries or of d_out.
  template <int Values>
  MOE_DEVICE void accumulate(Pairs& weights, uint64_t rows, float (&sums)[Values]) const {
    int column = first_column<2 * Values>(), within = 2 * Values < kTileDepth ? 2 * column : 0;
    rows = advanced(rows, column / kTileDepth * kQuerySlab + within);
    start_chained_product<Config::kDtype>(weights, rows, kQuerySlab, sums);
  }

  MOE_DEVICE void share(Pairs const& d_s) const {
    int lane = threadIdx.x % 32;
    MOE_UNROLL
    for (int i = 0; i < kQueries / 16; ++i) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"(shared_address(&own_scores(i / 4).at(lane % 16, i % 4 * 2 + lane / 16))), "r"(d_s[4 * i]),
                     "r"(d_s[4 * i + 1]), "r"(d_s[4 * i + 2]), "r"(d_s[4 * i + 3])
                   : "memory");
    }
    fence_async_reads();
  }

  // The sum runs down the rows of both operands.
  MOE_DEVICE void start_piece(int piece, Piece& d_q) const {
    constexpr int kPieceStride = Sizes::kPieceColumns == kTileDepth ? kKeySlab : 2 * Sizes::kPieceColumns;
    int in_scores = Sizes::first_row_of(piece) / 64 * int(sizeof(storage_.d_scores[0][0]));
    uint64_t d_s = advanced(stage_descriptor(storage_.d_scores, steps_ % 2), in_scores);
    uint64_t k = advanced(stage_descriptor(storage_.k, k_at().stage()), Sizes::slab_of(piece) * kPieceStride);
    pin(d_q);
    wgmma_fence();
    MOE_UNROLL
    for (int at = 0; at < kKeySlab; at += 16 * kTileRowBytes) {
      Wgmma<Config::kDtype, Sizes::kPieceColumns, true, true>::issue(advanced(d_s, at), advanced(k, at), d_q, at > 0);
    }
    wgmma_commit();
  }

  MOE_DEVICE uint64_t queries() const { return stage_descriptor(storage_.q, loop().q_at().stage()); }
  MOE_DEVICE uint64_t d_out() const { return stage_descriptor(storage_.d_out, loop().d_out_at().stage()); }
  MOE_DEVICE Loop& loop() { return static_cast<Loop&>(*this); }
  MOE_DEVICE Loop const& loop() const { return static_cast<Loop const&>(*this); }
};

}  // namespace moe_gate::attention::backward
