// The epilogue of the emitted GEMM on Hopper: it shows the accumulator to our EVT node, and stores nothing itself.
//
// CUTLASS's own would stage a matrix in shared memory, a subtile at a time between barriers, for a store that never
// comes. Instantiating that takes most of a build's time.
#pragma once

#include <cutlass/epilogue/dispatch_policy.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

#include "router/evt_node.cuh"

namespace moe_gate {

// The interface is that of a collective epilogue, as the ping-pong and the cooperative kernel call it.
template <class Node>
class RegisterEpilogue {
  // Stands for the pipelines that would load C and store D.
  struct NoPipeline {
    enum class ThreadCategory { Producer, Consumer };
    struct Params {
      ThreadCategory role;
      uint32_t dst_blockid, producer_arv_count, consumer_arv_count, transaction_bytes;
      int initializing_warp;
      bool always_wait;
    };
    struct SharedStorage {};
    static constexpr int Stages = 1;

    template <class... Ignored>
    MOE_DEVICE NoPipeline(Ignored const&...) {}
  };
  using State = cutlass::PipelineState<1>;

 public:
  using ElementC = void;
  using ElementD = void;
  using StrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using StrideD = StrideC;
  using LoadPipeline = NoPipeline;
  using StorePipeline = NoPipeline;
  using LoadPipelineState = State;
  using StorePipelineState = State;
  using PipelineStorage = typename NoPipeline::SharedStorage;
  using TensorStorage = typename Node::SharedStorage;
  using SharedStorage = TensorStorage;
  static constexpr bool RequiresTransactionBytes = false;

  using Arguments = typename Node::Arguments;
  using Params = Arguments;

  template <class Shape>
  static MOE_HOST_DEVICE constexpr int get_load_pipe_increment(Shape) {
    return 0;
  }
  template <class Shape>
  static MOE_HOST_DEVICE constexpr int get_store_pipe_increment(Shape) {
    return 0;
  }
  static MOE_DEVICE void prefetch_tma_descriptors(Params const&) {}

  MOE_DEVICE RegisterEpilogue(Params const& params, TensorStorage& shared) : node_(params, shared) {}

  MOE_DEVICE bool is_producer_load_needed() const { return false; }
  template <class... Ignored>
  MOE_DEVICE State load(Ignored const&...) {
    return {};
  }
  MOE_DEVICE void load_tail(NoPipeline, State) {}
  MOE_DEVICE auto store_tail(NoPipeline, State, NoPipeline, State) { return cute::make_tuple(State{}, State{}); }

  template <class Problem, class Shape, class Coordinate, class Accumulator, class Mma>
  MOE_DEVICE auto store(NoPipeline, State, NoPipeline, State, Problem problem, Shape, Coordinate tile,
                        Accumulator const& accumulator, Mma, int thread, TensorStorage&, int /*subtile*/ = -1) {
    constexpr int kValues = decltype(cute::size(accumulator))::value;
    static_assert(decltype(cute::size<0>(accumulator))::value == kValues, "a warpgroup's tile is one wgmma's");
    cutlass::Array<float, kValues> fragment;
    MOE_UNROLL
    for (int i = 0; i < kValues; ++i) fragment[i] = accumulator.data()[i];

    auto tokens = TokenTile::from_end(cute::get<0>(tile), cute::size<0>(Shape{}), cute::get<0>(problem));
    auto callbacks =
        node_.get_consumer_store_callbacks(TilePlace{tokens, cute::get<0>(tile), cute::get<1>(tile), thread});
    callbacks.begin();
    callbacks.visit(fragment, 0, 0, 0);
    callbacks.end();
    return cute::make_tuple(State{}, State{});
  }

 protected:
  Node node_;
};

// Blackwell's: see blackwell_epilogue.cuh.
struct TensorMemory;
template <class Node, class Memory = TensorMemory>
class TensorMemoryEpilogue;

}  // namespace moe_gate

// The emitted text asks this builder for its epilogue. CUTLASS's own, which we do not include, takes the same
// parameters.
namespace cutlass::epilogue::collective {

struct EpilogueTileAuto;

template <class Arch, class OpClass, class Tile, class Cluster, class Subtile, class Accumulator, class Compute,
          class C, class LayoutC, int AlignmentC, class D, class LayoutD, int AlignmentD, class Schedule, class Node>
struct CollectiveBuilder {
  using CollectiveOp = std::conditional_t<Arch::kMinComputeCapability == 90, moe_gate::RegisterEpilogue<Node>,
                                          moe_gate::TensorMemoryEpilogue<Node>>;
};

}  // namespace cutlass::epilogue::collective
