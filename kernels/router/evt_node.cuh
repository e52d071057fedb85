// The epilogue visitor tree node that routes a CUTLASS GEMM's accumulator. The GEMM stores no matrix of its own.
#pragma once

#include <cutlass/epilogue/fusion/sm90_visitor_tma_warpspecialized.hpp>

#include "router/peers.cuh"
#include "router/selector.cuh"

namespace moe_gate {

// Tiling has kTokens and kExperts, a CTA tile's shape, and kParts, the tiles across all experts.
//
// Several parts run as one cluster that multicasts x. A CTA's mainloop then cannot end until every peer has consumed
// a stage of the same tile, provided that it is longer than the pipeline. That orders each tile's messages after the
// peers' set-up and after their previous epilogue.
template <class Rule, class Tiling>
class TopKSoftmaxNode {
  using Row = AccumulatorRow<Tiling::kExperts>;
  static constexpr int kParts = Tiling::kParts, kThreads = 2 * Tiling::kTokens, kWarps = kThreads / 32;
  static_assert(kParts == 1 || kWarps == 8, "a mailbox belongs to one consumer warp");
  using Cluster = ClusterPeers<Row, kParts, Rule::kTopK>;
  using Peers = std::conditional_t<kParts == 1, Alone, Cluster>;
  using Tables = ExpertTables<Rule, Tiling::kExperts, kParts>;
  using Select = Selector<Rule, Row, Tables, Peers>;

 public:
  using ElementAux = uint8_t;  // sizes a staging buffer that the epilogue allocates and we never use
  using Arguments = moe_gate::Arguments;
  using Params = Arguments;

  // Ping-pong warpgroups take turns in the epilogue, so they share the tables and the scratch.
  struct SharedStorage {
    Tables tables;
    typename Select::Scratch scratch[kWarps];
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

  MOE_DEVICE TopKSoftmaxNode(Params const& args, SharedStorage const& shared)
      : args_(args), shared_(const_cast<SharedStorage&>(shared)) {
    if constexpr (kParts > 1) {
      if (int warp = consumer_warp(); warp >= 0) Cluster::initialize(shared_.mailboxes[warp]);
    }
  }

  MOE_DEVICE bool is_producer_load_needed() const { return false; }
  MOE_DEVICE bool is_C_load_needed() const { return false; }

  template <class LoadArgs>
  MOE_DEVICE auto get_producer_load_callbacks(LoadArgs const&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  template <class Coordinates>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    TopKSoftmaxNode& node;
    Coordinates coordinates;  // (value, m, n, epi_m, epi_n) -> (row, column), counted from the thread's first
    Team team;
    int64_t first_token;
    int tile, part;
    float rows[2][Row::kValues];

    // The epilogue's own barriers, between its subtiles, publish the tables before `end`.
    MOE_DEVICE void begin() {
      if (!node.filled_ || node.args_.stats.records)
        node.shared_.tables.fill(node.args_, part * Tiling::kExperts, team);
      node.filled_ = true;
    }

    // Only renames registers: the loops around it are unrolled.
    template <int Size>
    MOE_DEVICE auto visit(cutlass::Array<float, Size> const& fragment, int epi_v, int epi_m, int epi_n) {
      auto subtile = coordinates(cute::_, cute::_, cute::_, epi_m, epi_n);
      MOE_UNROLL
      for (int i = 0; i < Size; ++i) {
        auto at = subtile(epi_v * Size + i);
        rows[cute::get<0>(at) / 8][Row::value_of(cute::get<1>(at))] = fragment[i];
      }
      return cutlass::Array<ElementAux, Size>{};
    }

    MOE_DEVICE void end() { node.route(rows, first_token, tile, part, team); }
  };

  template <bool ReferenceSrc, class StoreArgs>
  MOE_DEVICE auto get_consumer_store_callbacks(StoreArgs const& store) {
    static_assert(cute::size(decltype(store.tiled_mma){}) == kThreads, "each thread holds two rows");
    Team team{int(unsigned(store.thread_idx) % kThreads), kThreads};
    int64_t first_token = args_.tokens - int64_t(cute::get<0>(store.residue_tCcD));
    int tile = cute::get<0>(store.tile_coord_mnkl), part = kParts == 1 ? 0 : int(cute::get<1>(store.tile_coord_mnkl));
    return Callbacks<decltype(store.tCcD)>{{}, *this, store.tCcD, team, first_token, tile, part};
  }

 private:
  static MOE_DEVICE int consumer_warp() { return cutlass::canonical_warp_idx_sync() - cutlass::NumWarpsPerWarpGroup; }

  MOE_DEVICE void route(float (&rows)[2][Row::kValues], int64_t first_token, int tile, int part, Team team) {
    if constexpr (kParts > 1) peers_.bind(shared_.mailboxes[consumer_warp()], part);
    Select selector(args_, shared_.tables, shared_.scratch, team, peers_);
    Token owned{};  // part 0 finishes the threads' first rows, and part 1 their second

    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (kParts == 1) {
        selector.template route<false>(rows[half], first_token + 8 * half);
      } else {
        Token token = selector.prepare(rows[half], first_token + 8 * half);
        selector.choose(rows[half], token);
        peers_.send_best(selector.chosen(), half);
        selector.tally(rows[half], token);
        if (half == part) owned = token;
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
