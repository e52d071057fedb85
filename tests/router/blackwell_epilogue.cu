// Runs the epilogue of the emitted Blackwell GEMM, and so our node, on a card without tensor memory.
// It follows the generated definitions of Rule, Tiling and Gemm. Global memory stands in for tensor memory, a copy of
// given logits for the mainloop, and plain loads for tcgen05.ld. All else is what a B200 would run.

namespace stand_in {

constexpr int kCtas = 3, kLanes = 128, kColumns = 512;
__device__ uint32_t memory[kCtas][kLanes][kColumns];

// An address is lane << 16 | column.
__device__ uint32_t& cell(uint32_t address, int lane = 0, int column = 0) {
  return memory[blockIdx.x][(address >> 16) + lane][(address & 0xffff) + column];
}

// The two shapes of tcgen05.ld, as the PTX manual draws them. They owe nothing to CuTe's layouts.
template <class Real>
struct Load : Real {
  static constexpr int kRegisters = std::extent_v<typename Real::DRegisters>;
  static constexpr bool k32x32b =
      std::is_same_v<Real, SM100_TMEM_LOAD_32dp32b16x> || std::is_same_v<Real, SM100_TMEM_LOAD_32dp32b32x>;
  static_assert(k32x32b || std::is_same_v<Real, SM100_TMEM_LOAD_16dp256b2x> ||
                std::is_same_v<Real, SM100_TMEM_LOAD_16dp256b4x>);

  static __device__ uint32_t read(uint32_t address, int r) {
    int thread = threadIdx.x % 32;
    if (k32x32b) return cell(address, thread, r);
    return cell(address, thread / 4 + r / 2 % 2 * 8, r / 4 * 8 + thread % 4 * 2 + r % 2);
  }
};

template <class Real, class From, class FromLayout, class To, class ToLayout>
__device__ void copy_unpack(Copy_Traits<Load<Real>> const&, Tensor<From, FromLayout> const& source,
                            Tensor<To, ToLayout>& target) {
  static_assert(decltype(size(target))::value == Load<Real>::kRegisters);
  uint32_t address = raw_pointer_cast(source.data());
  MOE_UNROLL
  for (int r = 0; r < Load<Real>::kRegisters; ++r) target(r) = __uint_as_float(Load<Real>::read(address, r));
}

// The accumulator is ready before the epilogue is called.
struct Pipeline {
  static constexpr int Stages = 1;
  using State = cutlass::PipelineState<Stages>;
  __device__ cutlass::ConsumerToken consumer_try_wait(State) { return {cutlass::BarrierStatus::WaitDone}; }
  __device__ void consumer_wait(State, cutlass::ConsumerToken) {}
  __device__ void consumer_release(State) {}
};

template <class Epilogue>
struct WithLoad;

template <class Policy, class Tile, class Subtile, class C, class StrideC, class D, class StrideD, class Node,
          class Real, class... Rest>
struct WithLoad<cutlass::epilogue::collective::CollectiveEpilogue<Policy, Tile, Subtile, C, StrideC, D, StrideD, Node,
                                                                  Real, Rest...>> {
  using Type = cutlass::epilogue::collective::CollectiveEpilogue<Policy, Tile, Subtile, C, StrideC, D, StrideD, Node,
                                                                 Load<Real>, Rest...>;
};

}  // namespace stand_in

template <class Real>
struct cute::Copy_Traits<stand_in::Load<Real>> : cute::Copy_Traits<Real> {};

using Epilogue = stand_in::WithLoad<Gemm::CollectiveEpilogue>::Type;
using Mainloop = Gemm::CollectiveMainloop;

// An MMA of 64 rows leaves 16 in each warp's 32 lanes.
__host__ __device__ constexpr int lane_of(int row) { return Tiling::kTokens == 64 ? row / 16 * 32 + row % 16 : row; }

struct Shared {
  Epilogue::TensorStorage tensors;
  Epilogue::PipelineStorage loads;
};

struct Params {
  Epilogue::Params epilogue;
  int tiles;
  unsigned reversed;  // bit n % 32: whether a CTA's n-th tile comes with its last subtile first
};

__global__ void __launch_bounds__(Epilogue::ThreadCount, 1) epilogue_kernel(__grid_constant__ Params const params) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<Shared*>(bytes);
  auto const& args = params.epilogue.thread;
  moe_gate::wait_for_previous_kernel();

  Epilogue epilogue(params.epilogue, shared.tensors);
  Epilogue::LoadPipeline::Params load_params;  // never used, since the node loads nothing
  load_params.producer_arv_count = load_params.consumer_arv_count = 1;
  Epilogue::LoadPipeline loads(shared.loads, load_params);
  Epilogue::StorePipeline::Params store_params;
  store_params.always_wait = true;
  Epilogue::StorePipeline stores(store_params);
  auto store_state = cutlass::make_producer_start_state<Epilogue::StorePipeline>();
  auto stages = Mainloop::init_tmem_tensors(Epilogue::EpilogueTile{});
  Mainloop::set_tmem_offsets(stages, 0);

  for (int tile = blockIdx.x, turn = 0; tile < params.tiles; tile += gridDim.x, ++turn) {
    auto accumulator = get<0>(Mainloop::slice_accumulator(stages, turn % Gemm::AccumulatorPipelineStageCount));
    static_assert(decltype(layout<0>(accumulator.layout())){}(Int<37>{}, Int<5>{}) == (lane_of(37) << 16 | 5));
    uint32_t first = raw_pointer_cast(accumulator.data());
    for (int i = threadIdx.x; i < Tiling::kTokens * Tiling::kExperts; i += blockDim.x) {
      int row = i / Tiling::kExperts, expert = i % Tiling::kExperts, token = tile * Tiling::kTokens + row;
      bool given = token < args.tokens && expert < Rule::kExperts;
      float logit = given ? static_cast<float const*>(args.x)[token * args.x_stride + expert] : 1e30f;  // would win
      stand_in::cell(first, lane_of(row), expert) = __float_as_uint(logit);
    }
    __syncthreads();

    // With accumulators that overlap, CUTLASS goes backwards in phase 0.
    stand_in::Pipeline::State state(0, !(params.reversed >> turn % 32 & 1), 0);
    store_state = get<1>(epilogue.store</*ReuseTmem=*/true>(
        loads, Epilogue::LoadPipelineState{}, stores, store_state, stand_in::Pipeline{}, state,
        make_shape(args.tokens, int(Rule::kExperts), 1, 1), Gemm::CtaShape_MNK{}, make_coord(tile, 0, _, 0),
        Gemm::TileShape{}, Gemm::TiledMma{}, accumulator, shared.tensors));
  }
  tma_store_wait<0>();
}

namespace moe_gate {

struct Order {
  void* sink;
  unsigned reversed;
};

// `args.x` holds float32 logits.
cudaError_t launch_stand_in(Queue queue, Arguments const& args, Order const& order) {
  int tiles = round_up(ceil_div(args.tokens, Tiling::kTokens), size<0>(Gemm::ClusterShape{}));
  Params params{epilogue_params<Epilogue>(args, order.sink), tiles, order.reversed};
  MOE_TRY(launch<epilogue_kernel>({stand_in::kCtas, Epilogue::ThreadCount, sizeof(Shared)}, queue, params));
  return launch_totals<Rule>(queue, args, tiles);
}

}  // namespace moe_gate
