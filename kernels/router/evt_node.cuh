// The epilogue visitor tree node that routes a CUTLASS GEMM's accumulator, on Hopper and on Blackwell.
#pragma once

#include <cutlass/array.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/fusion/sm90_visitor_tma_warpspecialized.hpp>

#include "router/peers.cuh"
#include "router/selector.cuh"
#include "router/token_loads.cuh"

namespace moe_gate {

// What the epilogue tells the node: the tile's tokens, its place in the grid, and the thread's in the epilogue.
struct TilePlace {
  TokenTile tokens;
  int row, column, thread;
};

// The two rows that a thread holds of a whole wgmma accumulator.
template <int Columns>
struct WgmmaRows {
  using Row = AccumulatorRow<Columns>;
  static constexpr int kRows = 2, kRowStep = 8;

  static MOE_DEVICE int first_token(int tile_token, int thread) {
    return tile_token + thread / 32 * 16 + thread % 32 / 4;
  }

  static MOE_DEVICE void place(float (&rows)[kRows][Row::kValues], cutlass::Array<float, Columns / 2> const& fragment) {
    MOE_UNROLL
    for (int i = 0; i < Columns / 2; ++i) rows[i / 2 % 2][i / 4 * 2 + i % 2] = fragment[i];
  }
};

// The one row that a thread holds of 128 rows in tensor memory.
template <int Columns>
struct WholeRows {
  using Row = RowLayout<1, Columns, Columns>;
  static constexpr int kRows = 1, kRowStep = 1;

  static MOE_DEVICE int first_token(int tile_token, int thread) { return tile_token + thread; }

  static MOE_DEVICE void place(float (&rows)[kRows][Columns], cutlass::Array<float, Columns> const& fragment) {
    MOE_UNROLL
    for (int i = 0; i < Columns; ++i) rows[0][i] = fragment[i];
  }
};

// Tiling has
//   kTokens, kExperts   a CTA tile's shape
//   kParts              the tiles across all experts
//   kThreads, kLanes    the threads of an epilogue, and those that share a row
//
// Several parts run as one cluster that multicasts x. A CTA's mainloop then cannot end until every peer has consumed
// a stage of the same tile, provided that it is longer than the pipeline. That orders each tile's messages after the
// peers' set-up and after their previous epilogue.
template <class Rule, class Tiling>
class TopKSoftmaxNode {
  using Rows = std::conditional_t<Tiling::kLanes == 1, WholeRows<Tiling::kExperts>, WgmmaRows<Tiling::kExperts>>;
  using Row = typename Rows::Row;
  static constexpr int kParts = Tiling::kParts, kThreads = Tiling::kThreads, kWarps = kThreads / 32;
  static_assert(kParts == 1 || kWarps == 8, "a mailbox belongs to one consumer warp");
  using Cluster = ClusterPeers<Row, kParts, Rule::kTopK>;
  using Peers = std::conditional_t<kParts == 1, Alone, Cluster>;
  using Tables = ExpertTables<Rule, Tiling::kExperts, kParts>;
  using Scratch = WarpScratch<Rule, Row, kParts>;

 public:
  using Arguments = moe_gate::Arguments;
  using Params = Arguments;

  // Only one ping-pong warpgroup is in the epilogue at a time, so they share the tables and the scratch.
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

  MOE_DEVICE TopKSoftmaxNode(Params const& args, SharedStorage const& shared)
      : args_(args), shared_(const_cast<SharedStorage&>(shared)) {
    Tables::prefetch(args, threadIdx.x);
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

  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    TopKSoftmaxNode& node;
    ThreadGroup group;
    TokenTile tokens;  // from the thread's first
    int tile, part;
    float rows[Rows::kRows][Row::kValues];

    MOE_DEVICE void begin() {
#if __CUDA_ARCH__ >= 1000
      // Here the epilogue has warps of its own, which begin before there is an accumulator to wait for.
      if (!node.filled_) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
      if (!node.filled_ || node.args_.stats.records) {
        node.shared_.tables.template fill<kThreads>(node.args_, part * Tiling::kExperts, group);
        sync();
      }
      node.filled_ = true;
    }

    // Our epilogues show a thread's whole accumulator at once, and store nothing.
    template <int Size>
    MOE_DEVICE void visit(cutlass::Array<float, Size> const& fragment, int /*epi_v*/, int /*epi_m*/, int /*epi_n*/) {
      Rows::place(rows, fragment);
    }

    // `maxima` are as `Selector::route` takes them.
    template <int Blocks = 0>
    MOE_DEVICE void end(Keys<Blocks> const& maxima = {}) {
      node.route(rows, maxima, tokens, tile, part, group);
    }
  };

  MOE_DEVICE auto get_consumer_store_callbacks(TilePlace tile) {
    int thread = unsigned(tile.thread) % kThreads, part = kParts == 1 ? 0 : tile.column;
    TokenTile tokens{Rows::first_token(tile.tokens.first, thread), tile.tokens.end};
    return Callbacks{{}, *this, {thread, kThreads}, tokens, tile.row, part};
  }

 private:
  static MOE_DEVICE void sync() {
    cutlass::arch::NamedBarrier::sync(kThreads, cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
  }

  static MOE_DEVICE int consumer_warp() { return cutlass::canonical_warp_idx_sync() - cutlass::NumWarpsPerWarpGroup; }

  // A lane's j-th place in a list of K is k. The last may lie in the list's spare room.
  template <class Body>
  static MOE_DEVICE void each_of_best(Body body) {
    MOE_UNROLL
    for (int j = 0; j < ceil_div(Rule::kTopK, Row::kLanes); ++j) body(j, j * Row::kLanes + Row::lane());
    __syncwarp();
  }

  template <int Blocks>
  MOE_DEVICE void route(float (&rows)[Rows::kRows][Row::kValues], Keys<Blocks> const& maxima, TokenTile tokens,
                        int tile, int part, ThreadGroup group) {
    if constexpr (kParts > 1) peers_.bind(shared_.mailboxes[consumer_warp()], part);
    Selector<Rule, Row, Tables, Peers> selector(args_, shared_.tables, shared_.scratch, group, peers_);
    Token owned{};  // part 0 finishes the threads' first rows, and part 1 their second

    // Both rows run through one copy of the code, since two would not fit the instruction cache.
    auto &z = rows[0], &last = rows[Rows::kRows - 1];
    constexpr bool kMergesLast = kParts > 1 && !Rule::kHistogram;
    MOE_NO_UNROLL
    for (int r = 0; r < Rows::kRows; ++r) {
      int index = tokens.first + Rows::kRowStep * r;
      if (index >= tokens.end) index = args_.tokens;
      if constexpr (kParts == 1) {
        selector.template route<false>(z, index, maxima);
      } else {
        Token token = selector.prepare(z, index);
        selector.choose(z, token);
        if (r != part) peers_.send_best(selector.chosen(), selector.inbox(), r);
        if constexpr (Rule::kHistogram) {  // All parts need the row's best K while they still hold its logits.
          if (r == part) peers_.receive_best(), selector.merge(token);
          selector.add_to_histogram(z, token, r);
          if (r == part) selector.finish(token);
        }
        selector.add_statistics(z, token);
        if (r == part) owned = token;
      }
      if (r == Rows::kRows - 1) break;
      MOE_UNROLL
      for (int i = 0; i < Row::kValues; ++i) z[i] = last[i];
      // The second row needs the list, so the first row's best wait in the registers that it has just left.
      if constexpr (kMergesLast)
        each_of_best([&](int j, int k) { memcpy(last + 2 * j, selector.chosen() + k, sizeof(Entry)); });
    }
    if constexpr (kMergesLast) {
      if (part == 0) each_of_best([&](int j, int k) { memcpy(selector.chosen() + k, last + 2 * j, sizeof(Entry)); });
      if (part < 2) {
        peers_.receive_best();
        selector.merge(owned);
        selector.finish(owned);
      }
    }
    selector.write_record(tile * kParts + part, [] { sync(); });
  }

  Arguments const& args_;
  SharedStorage& shared_;
  Peers peers_;
  bool filled_ = false;
};

}  // namespace moe_gate
