// Rows too wide for one tile: each CTA of a cluster holds a part, and they carry the online softmax and the top K
// across through distributed shared memory. Warp w talks only to warp w of the others, so no CTA-wide barrier is
// needed.
#pragma once

#include "common/cluster.cuh"
#include "common/online_softmax.cuh"
#include "router/top_k.cuh"

namespace moe_gate {

template <class Row, int Parts, int K>
class ClusterPeers {
  static constexpr int kRows = Row::kRowsPerWarp;
  static_assert(Parts <= Row::kLanes, "lane p writes to part p");

 public:
  static constexpr int kParts = Parts;

  // One for each warp.
  struct alignas(16) Mailbox {
    float2 pairs[2][kRows][Parts];  // a peer can be one exchange ahead of us, never two
    Barrier best_arrived, pairs_arrived[2];
  };

  // Nothing here keeps a peer from writing before this, or from sending a tile's best before we have read the
  // last tile's. The mainloop does: see evt_node.cuh.
  static MOE_DEVICE void initialize(Mailbox& mailbox) {
    if (threadIdx.x % 32 == 0) {
      mailbox.best_arrived.initialize(1);
      mailbox.pairs_arrived[0].initialize(1);
      mailbox.pairs_arrived[1].initialize(1);
      Barrier::publish();
    }
    __syncwarp();
  }

  MOE_DEVICE void bind(Mailbox& mailbox, int part) { mailbox_ = &mailbox, part_ = part; }
  MOE_DEVICE int part() const { return part_; }

  // Both combine the parts in one order, so that all get the same bits.
  MOE_DEVICE void merge(OnlineSoftmax& softmax) {
    float2 const* parts = exchange({softmax.max, softmax.sum});
    softmax = {parts[0].x, parts[0].y};
    MOE_UNROLL
    for (int p = 1; p < Parts; ++p) softmax.merge({parts[p].x, parts[p].y});
  }

  MOE_DEVICE float sum(float x) {
    float2 const* parts = exchange({x, 0.f});
    x = parts[0].x;
    MOE_UNROLL
    for (int p = 1; p < Parts; ++p) x += parts[p].x;
    return x;
  }

  MOE_DEVICE float max(float x) {
    float2 const* parts = exchange({x, 0.f});
    MOE_UNROLL
    for (int p = 0; p < Parts; ++p) x = max_nan(x, parts[p].x);
    return x;
  }

  // Gives every part the owner's entry.
  MOE_DEVICE Entry broadcast(Entry entry, int owner) {
    float2 pair = exchange({entry.logit, __int_as_float(entry.id)})[owner];
    return {pair.x, __float_as_int(pair.y)};
  }

  // The other parts send K entries for each row to the inbox of the row's owner, which calls `receive_best`.
  MOE_DEVICE void send_best(Entry const* best, Entry* inbox, int owner) {
    Entry* slots = inbox + (part_ - (part_ > owner)) * K;
    MOE_UNROLL
    for (int j = 0; j < ceil_div(K, Row::kLanes); ++j) {
      int k = j * Row::kLanes + Row::lane();
      if (k < K) cluster::send(best[k], slots + k, &mailbox_->best_arrived, owner);
    }
    __syncwarp();
  }

  MOE_DEVICE void receive_best() { await(mailbox_->best_arrived, kRows * (Parts - 1) * K * sizeof(Entry), tiles_++); }

 private:
  MOE_DEVICE float2 const* exchange(float2 pair) {
    int side = exchanges_ % 2;
    float2* parts = mailbox_->pairs[side][Row::row_in_warp()];
    if (Row::lane() < Parts) cluster::send(pair, parts + part_, &mailbox_->pairs_arrived[side], Row::lane());
    await(mailbox_->pairs_arrived[side], sizeof(mailbox_->pairs[0]), exchanges_++ / 2);
    return parts;
  }

  static MOE_DEVICE void await(Barrier& barrier, int bytes, unsigned use) {
    if (threadIdx.x % 32 == 0) barrier.arrive_expecting(bytes);
    barrier.wait(use % 2);
    __syncwarp();
  }

  Mailbox* mailbox_;
  int part_;
  unsigned exchanges_ = 0, tiles_ = 0;
};

}  // namespace moe_gate
