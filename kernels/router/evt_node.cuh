// The epilogue visitor tree node that routes a CUTLASS GEMM's accumulator, on Hopper and on Blackwell.
#pragma once

#include <cutlass/epilogue/fusion/sm90_visitor_tma_warpspecialized.hpp>

#include "router/epilogue_rows.cuh"
#include "router/peers.cuh"
#include "router/selector.cuh"

namespace moe_gate {

// Tiling has
//   kTokens, kExperts   a CTA tile's shape
//   kParts              the tiles across all experts
//   kThreads, kLanes    the threads of an epilogue, and those that share a row. Shared memory is laid out before the
//                       epilogue exists, so these size it, and are checked when the epilogue shows its own layout.
//   Staged              the element of the matrix that the epilogue stages in shared memory, and we never use
//
// Several parts run as one cluster that multicasts x. A CTA's mainloop then cannot end until every peer has consumed
// a stage of the same tile, provided that it is longer than the pipeline. That orders each tile's messages after the
// peers' set-up and after their previous epilogue.
template <class Rule, class Tiling>
class TopKSoftmaxNode {
  using Planned = StridedRow<Tiling::kLanes, Tiling::kExperts>;
  static constexpr int kParts = Tiling::kParts, kThreads = Tiling::kThreads, kWarps = kThreads / 32;
  static_assert(kParts == 1 || kWarps == 8, "a mailbox belongs to one consumer warp");
  using Cluster = ClusterPeers<Planned, kParts, Rule::kTopK>;
  using Peers = std::conditional_t<kParts == 1, Alone, Cluster>;
  using Tables = ExpertTables<Rule, Tiling::kExperts, kParts>;
  using Scratch = WarpScratch<Rule, Planned, kParts>;

 public:
  using ElementAux = typename Tiling::Staged;
  using Arguments = moe_gate::Arguments;
  using Params = Arguments;

  // Ping-pong warpgroups take turns in the epilogue, so they share the tables and the scratch.
  struct SharedStorage {
    Tables tables;
    Scratch scratch[kWarps];
    std::conditional_t<kParts == 1, char, typename Cluster::Mailbox> mailboxes[kWarps];
  };

  template <class Problem>
  static constexpr Params to_underlying_arguments(Problem const&, Arguments const& args, void*) {
    return args;
  }
  template <class Problem>
  static size_t get_workspace_size(Problem const&, Arguments const&) {
    return 0;
  }

  // Blackwell's builder names this in host code, to learn the node's type.
  MOE_HOST_DEVICE TopKSoftmaxNode(Params const& args, SharedStorage const& shared)
      : args_(args), shared_(const_cast<SharedStorage&>(shared)) {
#ifdef __CUDA_ARCH__
    if constexpr (kParts > 1) {
      if (int warp = consumer_warp(); warp >= 0) Cluster::initialize(shared_.mailboxes[warp]);
    }
#endif
  }

  MOE_DEVICE bool is_producer_load_needed() const { return false; }
  MOE_DEVICE bool is_C_load_needed() const { return false; }

  template <class LoadArgs>
  MOE_DEVICE auto get_producer_load_callbacks(LoadArgs const&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  template <class Rows>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    TopKSoftmaxNode& node;
    Team team;
    int64_t first_token;
    int tile, part;
    float rows[Rows::kRows][Rows::Row::kValues];

    // The epilogue's own barriers, between its subtiles, publish the tables before `end`.
    MOE_DEVICE void begin() {
#if __CUDA_ARCH__ >= 1000
      // Here the epilogue has warps of its own, which begin before there is an accumulator to wait for.
      if (!node.filled_) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
      if (!node.filled_ || node.args_.stats.records)
        node.shared_.tables.fill(node.args_, part * Tiling::kExperts, team);
      node.filled_ = true;
    }

    template <int Size>
    MOE_DEVICE auto visit(cutlass::Array<float, Size> const& fragment, int epi_v, int epi_m, int epi_n) {
      Rows::place(rows, fragment, epi_v, epi_m, epi_n);
      return cutlass::Array<ElementAux, Size>{};
    }

    MOE_DEVICE void end() { node.template route<Rows>(rows, first_token, tile, part, team); }
  };

  template <bool ReferenceSrc, class StoreArgs>
  MOE_DEVICE auto get_consumer_store_callbacks(StoreArgs const& store) {
    using Rows = EpilogueRows<ReferenceSrc, StoreArgs>;
    static_assert(Rows::kTileRows == Tiling::kTokens && Rows::kTileColumns == Tiling::kExperts);
    static_assert(Rows::kThreads == kThreads && Rows::Row::kLanes == Tiling::kLanes,
                  "shared memory is sized for these");
    static_assert(kParts == 1 || Rows::kRows == 2, "the first two parts finish one row each");
    Team team{int(unsigned(store.thread_idx) % kThreads), kThreads};
    int64_t first_token = args_.tokens - int64_t(cute::get<0>(store.residue_tCcD));
    int tile = cute::get<0>(store.tile_coord_mnkl), part = kParts == 1 ? 0 : int(cute::get<1>(store.tile_coord_mnkl));
    return Callbacks<Rows>{{}, *this, team, first_token, tile, part};
  }

 private:
  static MOE_DEVICE int consumer_warp() { return cutlass::canonical_warp_idx_sync() - cutlass::NumWarpsPerWarpGroup; }

  template <class Rows>
  MOE_DEVICE void route(float (&rows)[Rows::kRows][Rows::Row::kValues], int64_t first_token, int tile, int part,
                        Team team) {
    if constexpr (kParts > 1) peers_.bind(shared_.mailboxes[consumer_warp()], part);
    Selector<Rule, typename Rows::Row, Tables, Peers> selector(args_, shared_.tables, shared_.scratch, team, peers_);
    Token owned{};  // part 0 finishes the threads' first rows, and part 1 their second

    MOE_UNROLL
    for (int r = 0; r < Rows::kRows; ++r) {
      if constexpr (kParts == 1) {
        selector.template route<false>(rows[r], first_token + Rows::kRowStep * r);
      } else {
        Token token = selector.prepare(rows[r], first_token + Rows::kRowStep * r);
        selector.choose(rows[r], token);
        peers_.send_best(selector.chosen(), r);
        selector.tally(rows[r], token);
        if (r == part) owned = token;
      }
    }
    if constexpr (kParts > 1) {
      if (part < 2) {
        selector.merge(peers_.receive_best(), owned);
        selector.finish(owned);
      }
    }
    selector.write_record(tile * kParts + part, [] {
      cutlass::arch::NamedBarrier::sync(kThreads, cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
    });
  }

  Arguments const& args_;
  SharedStorage& shared_;
  Peers peers_;
  bool filled_ = false;
};

}  // namespace moe_gate
