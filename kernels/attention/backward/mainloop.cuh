// One warpgroup's 64 keys against each step's block of queries. Scores are held transposed, keys by queries, so that
// two of the five GEMMs take them straight from registers:
//
//   S = K Q^T      P = exp(scale S - lse)     dV += P dO
//   dP = V dO^T    dS = P (dP - delta)        dK += dS Q      dQ = dS^T K
//
// dQ sums over all keys of the tile, so the warpgroups exchange dS through shared memory, and each makes some pieces.
// Each stretch of arithmetic has a GEMM running behind it: P has dP, dS has dV, and the store of dQ has dK.
#pragma once

#include "attention/backward/storage.cuh"
#include "attention/mask.cuh"
#include "common/wgmma_chain.cuh"

namespace moe_gate::attention::backward {

template <class Config>
class Mainloop {
  using Sizes = Storage<Config>;
  static constexpr int kQueries = Config::kBlockQueries, kKeys = Config::kBlockKeys;
  // With heads of 256, dK and dV of 64 keys would fill a warpgroup's registers. Then both warpgroups take the same keys
  // and compute the same scores, and each keeps half of the columns.
  static constexpr int kSharers = 64 * kWarpgroups / kKeys;
  static constexpr int kKeyColumns = Config::kHeadDim / kSharers, kValueColumns = Config::kValueDim / kSharers;
  static constexpr int kKeySlab = Sizes::Keys::kSlabBytes, kQuerySlab = Sizes::Queries::kSlabBytes;
  static constexpr int kExchangeBarrier = 1, kClearBarriers = 2;
  using Scores = float[kQueries / 2];
  using Pairs = uint32_t[kQueries / 4];
  using Piece = float[kTileDepth / 2];

  struct Gradients {
    float k[kKeyColumns / 2] = {}, v[kValueColumns / 2] = {};
  };

 public:
  MOE_DEVICE Mainloop(Params const& params, Sizes& storage, int warpgroup)
      : params_(params), storage_(storage), warpgroup_(warpgroup) {}

  MOE_DEVICE void run() {
    for (;; work_at_.advance()) {
      storage_.work_ring.wait(work_at_);
      if (agreed(work().key_rows == 0)) return;
      Gradients sums;
      if (agreed(work().begin < work().end)) run_steps(sums);
      store(sums.k, params_.args.scale, params_.args.d_k, params_.args.k.head_dim);
      store(sums.v, 1.f, params_.args.d_v, params_.args.v.head_dim);
      __syncwarp();
      storage_.work_ring.release(work_at_);
    }
  }

 private:
  MOE_DEVICE void run_steps(Gradients& sums) {
    storage_.k_ring.wait(k_at());
    storage_.v_ring.wait(v_at());
    if (agreed(work().keys < kKeys)) {
      storage_.k[k_at().stage()].clear_from(work().keys);
      storage_.v.clear_from(work().keys);
      publish_zeros(kClearBarriers + warpgroup_);
    }
    int block = work().end - 1, heads_left = params_.args.pack, whole_blocks = work().queries / kQueries;
    MOE_NO_UNROLL
    for (int left = (work().end - work().begin) * heads_left; agreed(left > 0); --left, ++steps_) {
      step(block, agreed(block >= whole_blocks), left == 1, sums);
      if (--heads_left == 0) heads_left = params_.args.pack, --block;
    }
    storage_.k_ring.release(k_at());
    ++tiles_;
  }

  MOE_DEVICE void step(int block, bool partial, bool last, Gradients& sums) {
    Scores scores, d_scores;
    Pairs p, d_s;
    Piece d_q;
    storage_.q_ring.wait(q_at());
    if (partial) clear_unused_queries(block);
    uint64_t k = descriptor(storage_.k, k_at().stage()), q = descriptor(storage_.q, q_at().stage());
    uint64_t d_out = descriptor(storage_.d_out, d_out_at().stage());
    int own_keys = kSharers == 1 ? warpgroup_ * 64 * kTileRowBytes : 0;
    start_product<Config::kDtype, Sizes::Keys::kSlabs>(advanced(k, own_keys), kKeySlab, q, kQuerySlab, scores);
    auto start_d_scores = [&] {
      storage_.d_out_ring.wait(d_out_at());
      start_product<Config::kDtype, Sizes::Values::kSlabs>(advanced(tile_descriptor(&storage_.v), own_keys), kKeySlab,
                                                           d_out, kQuerySlab, d_scores);
    };
    constexpr bool kLean = Config::kEarlyValues == 2;
    bool masked = agreed(block < work().clear_begin | block >= work().clear_end);
    if constexpr (!kLean) start_d_scores();
    wgmma_wait<!kLean>();
    pin(scores);
    if (masked) mask(block, scores);
    exponentiate(scores);
    if constexpr (Config::kEarlyValues) {
      encode(scores, p);
      if constexpr (kLean) pin(p), start_d_scores();
      accumulate(p, d_out, sums.v);
    } else {
      pin(scores);
      storage_.q_ring.wait(q_at());  // Its branch keeps ptxas from lifting the next wait above the exponentials.
    }
    wgmma_wait<Config::kEarlyValues % 2>();
    if constexpr (kLean) pin(p), pin(sums.v);
    pin(d_scores);
    if (last) storage_.v_ring.release(v_at());
    if constexpr (Config::kEarlyValues >= 2) decode(p, scores);
    differentiate(scores, d_scores);
    encode(d_scores, d_s);
    if constexpr (!Config::kEarlyValues) encode(scores, p);
    share(d_s);
    if constexpr (!Config::kEarlyValues) accumulate(p, d_out, sums.v);
    if constexpr (Config::kOrder == 1) accumulate(d_s, q, sums.k);
    sync_threads<kExchangeBarrier>(128 * kWarpgroups);
    start_piece(warpgroup_, k, d_q);
    if constexpr (Config::kOrder == 1) {
      wgmma_wait<1>();
      if constexpr (!kLean) pin(p), pin(sums.v);
      pin(d_s), pin(sums.k);
      storage_.d_out_ring.release(d_out_at());
      storage_.q_ring.release(q_at());
      wgmma_wait<0>();
      send(d_q);
    } else {
      accumulate(d_s, q, sums.k);
      wgmma_wait<1>();
      if constexpr (!kLean) pin(p), pin(sums.v);
      storage_.d_out_ring.release(d_out_at());
      send(d_q);
      wgmma_wait<0>();
      pin(d_s), pin(sums.k);
      storage_.q_ring.release(q_at());
    }
    if (Sizes::kPieces > kWarpgroups && agreed(kWarpgroups + warpgroup_ < Sizes::kPieces)) {
      start_piece(kWarpgroups + warpgroup_, k, d_q);
      wgmma_wait<0>();
      send(d_q);
    }
  }

  // Such rows have zeros for lse and delta too, so they need no mask: P is at most 1, and dS is 0.
  MOE_DEVICE void clear_unused_queries(int block) {
    int used = work().queries - block * kQueries;
    storage_.d_out_ring.wait(d_out_at());
    storage_.q[q_at().stage()].clear_from(used);
    storage_.d_out[d_out_at().stage()].clear_from(used);
    publish_zeros(kClearBarriers + warpgroup_);
  }

  MOE_DEVICE void mask(int block, Scores& scores) const {
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      int key = row_of_thread(half) % kKeys, begin = work().diagonal + key - block * kQueries;
      mask_row(scores, half, begin, key < work().keys ? begin + params_.args.window : 0);
    }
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
    for_each_query(storage_.lse_log2[q_at().stage()],
                   [&](int i, float lse) { scores[i] = fast_exp2(__fmaf_rn(scores[i], params_.scale_log2, -lse)); });
  }

  MOE_DEVICE void differentiate(Scores const& p, Scores& d_p) const {
    for_each_query(storage_.delta[q_at().stage()], [&](int i, float delta) { d_p[i] = p[i] * (d_p[i] - delta); });
  }

  static MOE_DEVICE void encode(Scores const& scores, Pairs& pairs) {
    MOE_UNROLL
    for (int i = 0; i < kQueries / 4; ++i) pairs[i] = encode_pair<Config::kDtype>(scores[2 * i], scores[2 * i + 1]);
  }

  static MOE_DEVICE void decode(Pairs const& pairs, Scores& scores) {
    MOE_UNROLL
    for (int i = 0; i < kQueries / 2; ++i) scores[i] = Codec<Config::kDtype>::decode(pairs[i / 2] >> i % 2 * 16);
  }

  // Starts sums += weights times this warpgroup's columns of a block of queries or of d_out.
  template <int Values>
  MOE_DEVICE void accumulate(Pairs& weights, uint64_t rows, float (&sums)[Values]) const {
    int slab = first_column<2 * Values>() / kTileDepth;
    start_chained_product<Config::kDtype>(weights, advanced(rows, slab * kQuerySlab), kQuerySlab, sums);
  }

  // Steps alternate between two buffers. Whoever has passed a step's exchange knows that the other is no longer read.
  MOE_DEVICE StoreStaging& own_scores(int slab) const {
    return storage_.d_scores[steps_ % 2][slab][first_row_of_warp() / 16];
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
    fence_shared_writes();
  }

  // The sum runs down the rows of both operands.
  MOE_DEVICE void start_piece(int piece, uint64_t k, Piece& d_q) const {
    int in_scores = Sizes::first_row_of(piece) / 64 * int(sizeof(storage_.d_scores[0][0]));
    uint64_t d_s = advanced(descriptor(storage_.d_scores, steps_ % 2), in_scores);
    k = advanced(k, Sizes::slab_of(piece) * kKeySlab);
    pin(d_q);
    wgmma_fence();
    MOE_UNROLL
    for (int at = 0; at < kKeySlab; at += 16 * kTileRowBytes) {
      Wgmma<Config::kDtype, kTileDepth, true, true>::issue(advanced(d_s, at), advanced(k, at), d_q, at > 0);
    }
    wgmma_commit();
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
    fence_shared_writes();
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
    int column = first_column<2 * Values>(), first = first_row_of_warp() % kKeys;
    int packs = params_.ragged.rows.value, pack = work().head / params_.pack;
    store_tile<Config::kDtype>(sums, head_dim - column, own_scores(0), [&](int row) {
      int64_t position = int64_t(work().batch) * args.k.length + work().first_key + first + row;
      return RowTarget{static_cast<uint16_t*>(gradient) + (position * packs + pack) * head_dim + column,
                       first + row < work().key_rows};
    });
  }

  template <int Columns>
  MOE_DEVICE int first_column() const {
    return kSharers == 1 ? 0 : warpgroup_ * Columns;
  }

  template <class Stage, int Stages>
  static MOE_DEVICE uint64_t descriptor(Stage const (&stages)[Stages], int stage) {
    return advanced(tile_descriptor(stages), stage * int(sizeof(Stage)));
  }

  // It stays in shared memory and is read where needed, since registers are scarce.
  MOE_DEVICE Work const& work() const { return storage_.work[work_at_.stage()]; }
  MOE_DEVICE Cursor<Config::kKeyStages> k_at() const { return {tiles_}; }
  MOE_DEVICE Cursor<1> v_at() const { return {tiles_}; }
  MOE_DEVICE Cursor<Sizes::kQueryStages> q_at() const { return {steps_}; }
  MOE_DEVICE Cursor<Config::kOutStages> d_out_at() const { return {steps_}; }

  Params const& params_;
  Sizes& storage_;
  int warpgroup_;
  unsigned tiles_ = 0, steps_ = 0;  // `tiles_` counts those that have steps
  Cursor<2> work_at_;
  Cursor<1> d_q_at_;
};

}  // namespace moe_gate::attention::backward
