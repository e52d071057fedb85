// The epilogue of the emitted GEMM on Blackwell: it loads the accumulator from tensor memory, shows it to our EVT node,
// and stores nothing itself. CUTLASS's own always stores a matrix, and cannot load with SM103's maxima.
//
//   tile        tensor memory's lanes                   a thread holds
//   128 tokens  one for each token                      a whole row
//   64 tokens   the first 16 of each warp's 32          a quarter of each of two rows, as on Hopper
#pragma once

#include "common/tensor_memory.cuh"
#include "router/epilogue.cuh"

namespace moe_gate {

// The interface is that of a collective epilogue, as the SM100 kernel calls it. A test passes its own `Memory`.
template <class Rule, class Tiling, class Memory>
class TensorMemoryEpilogue<TopKSoftmaxNode<Rule, Tiling>, Memory>
    : public RegisterEpilogue<TopKSoftmaxNode<Rule, Tiling>> {
  using Node = TopKSoftmaxNode<Rule, Tiling>;
  using Base = RegisterEpilogue<Node>;
  using State = typename Base::LoadPipelineState;
  using NoPipeline = typename Base::LoadPipeline;
  static constexpr bool kWholeRows = Tiling::kLanes == 1;
  static constexpr int kColumns = Tiling::kExperts, kValues = kWholeRows ? kColumns : kColumns / 2;
  static_assert(Tiling::kThreads == 128 && Tiling::kTokens == (kWholeRows ? 128 : 64) && Tiling::kParts == 1);

  // The maxima are those of the values in tensor memory, and of no use once a bias or a softcap has changed them.
  static constexpr bool kWithMax = Memory::kHasMax && kWholeRows && Rule::kPlainLogits && !Rule::kSoftcap;
  // The selection's bound is close if a row has 3K blocks. A block of two lets no more through than its list holds.
  static constexpr int kBlock = kColumns >= 24 * Rule::kTopK ? 8 : kColumns >= 12 * Rule::kTopK ? 4 : 2;
  using Maxima = Keys<kWithMax ? kColumns / kBlock : 0>;

 public:
  using Base::Base;
  using EpilogueTile = cute::Shape<cute::Int<Tiling::kTokens>, cute::Int<kColumns>>;
  struct CopyOpT2R {};  // for a scheduler that splits the hidden dimension, which ours does not
  static constexpr int ThreadCount = Tiling::kThreads, NumAccumulatorMtxs = 1, TmaTransactionBytes = 0;

  template <class Problem>
  static auto to_underlying_arguments(Problem const& problem, Arguments const& args, void* workspace) {
    return Node::to_underlying_arguments(problem, args, workspace);
  }
  template <class Problem>
  static size_t get_workspace_size(Problem const& problem, Arguments const& args) {
    return Node::get_workspace_size(problem, args);
  }

  template <bool Overlapping, class... Ignored>
  MOE_DEVICE State load(Ignored const&...) {
    return {};
  }
  template <class... Ignored>
  MOE_DEVICE void load_tail(Ignored const&...) {}
  template <class... Ignored>
  MOE_DEVICE void store_tail(Ignored const&...) {}

  template <bool Overlapping, class Pipeline, class Stage, class Problem, class CtaShape, class Coordinate,
            class MmaShape, class Mma, class Accumulator>
  MOE_DEVICE auto store(NoPipeline, State, NoPipeline, State, Pipeline accumulators, Stage stage, Problem, CtaShape,
                        Coordinate tile, MmaShape, Mma, Accumulator const& accumulator, typename Base::TensorStorage&) {
    static_assert(!Overlapping && is_laid_out_as_above<decltype(cute::layout<0>(accumulator))>());
    int thread = threadIdx.x % ThreadCount;  // A warp can reach only the lanes of its place in a warpgroup.
    int row = cute::get<0>(tile);
    TokenTile tokens{row * Tiling::kTokens, INT_MAX};
    auto callbacks = this->node_.get_consumer_store_callbacks(TilePlace{tokens, row, 0, thread});
    callbacks.begin();

    cutlass::Array<float, kValues> fragment;
    Maxima maxima;
    accumulators.consumer_wait(stage);
    read(cute::raw_pointer_cast(accumulator.data()) + (thread / 32 * 32 << 16), fragment.storage, maxima);
    accumulators.consumer_release(stage);
    ++stage;

    callbacks.visit(fragment, 0, 0, 0);
    callbacks.end(maxima);
    return cute::make_tuple(State{}, State{}, stage);
  }

 private:
  template <class Layout>
  static MOE_HOST_DEVICE constexpr bool is_laid_out_as_above() {
    bool holds = cute::size<0>(Layout{}) == Tiling::kTokens && cute::size<1>(Layout{}) == kColumns;
    for (int row = 0; row < Tiling::kTokens; ++row)
      holds &= Layout{}(row, kColumns - 1) == ((kWholeRows ? row : row / 16 * 32 + row % 16) << 16 | kColumns - 1);
    return holds;
  }

  static MOE_DEVICE void read(uint32_t address, float (&values)[kValues], Maxima& maxima) {
    Memory::begin();
    MOE_UNROLL
    for (int i = 0; i < kValues; i += kWithMax ? kBlock : 8) {
      if constexpr (kWithMax) Memory::template load_with_max<kBlock>(address + i, values + i, maxima.at[i / kBlock]);
      else if constexpr (kWholeRows) Memory::load_rows(address + i, values + i);
      else Memory::load_fragment(address + 2 * i, values + i);
    }
    Memory::end();
    TensorMemory::arrived(values);
    if constexpr (kWithMax) {
      TensorMemory::arrived(maxima.at);
      // A block that reaches into the tile's padding takes its maximum again, without it.
      MOE_UNROLL
      for (int i = Rule::kExperts / kBlock * kBlock; i < kColumns; ++i) {
        float value = i < Rule::kExperts ? values[i] : -INFINITY;
        maxima.at[i / kBlock] = i % kBlock ? max_nan(maxima.at[i / kBlock], value) : value;
      }
    }
  }
};

}  // namespace moe_gate
