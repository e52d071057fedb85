// Runs the epilogue of the Blackwell GEMM, and so our node, on a card without tensor memory.
// It follows the generated definitions of Rule and Tiling. Global memory stands in for tensor memory, a copy of given
// logits for the mainloop, and plain loads for tcgen05.ld. All else is what a B200 or a B300 would run.

namespace stand_in {

constexpr int kCtas = 3, kLanes = 128, kColumns = 512;
__device__ float memory[kCtas][kLanes][kColumns];
__device__ int loads_with_max;

// An address is lane << 16 | column.
__device__ float& cell(uint32_t address, int lane = 0, int column = 0) {
  return memory[blockIdx.x][(address >> 16) + lane][(address & 0xffff) + column];
}

// The shapes of tcgen05.ld, as the PTX manual draws them.
template <bool HasMax>
struct Memory {
  static constexpr bool kHasMax = HasMax;
  static __device__ void begin() {}
  static __device__ void end() {}

  static __device__ float read(uint32_t address, int lane, int column) {
    if (address >> 16 != threadIdx.x / 32 % 4 * 32) __trap();  // another warp's lanes
    return cell(address, lane, column);
  }

  static MOE_DEVICE void load_rows(uint32_t address, float* x) {
    for (int r = 0; r < 8; ++r) x[r] = read(address, threadIdx.x % 32, r);
  }

  static MOE_DEVICE void load_fragment(uint32_t address, float* x) {
    int thread = threadIdx.x % 32;
    for (int r = 0; r < 8; ++r) x[r] = read(address, thread / 4 + r / 2 % 2 * 8, r / 4 * 8 + thread % 4 * 2 + r % 2);
  }

  template <int Columns>
  static MOE_DEVICE void load_with_max(uint32_t address, float* x, float& max) {
    max = -INFINITY;
    for (int r = 0; r < Columns; ++r) max = moe_gate::max_nan(max, x[r] = read(address, threadIdx.x % 32, r));
    atomicAdd(&loads_with_max, 1);
  }
};

// The accumulator is ready before the epilogue is called, and is spoilt as soon as the epilogue hands it back.
struct Pipeline {
  uint32_t first;
  __device__ void consumer_wait(int) { __syncthreads(); }
  __device__ void consumer_release(int) {
    __syncthreads();
    for (int column = 0; column < Tiling::kExperts; ++column) cell(first, threadIdx.x, column) = NAN;
  }
};

// An MMA of 64 rows leaves 16 in each warp's 32 lanes. The real build checks CuTe's layout against the same rule.
using namespace cute;
using Rows = std::conditional_t<Tiling::kTokens == 64, Layout<Shape<_16, _4>, Stride<Int<1 << 16>, Int<32 << 16>>>,
                                Layout<_128, Int<1 << 16>>>;
using Tile = decltype(make_layout(Rows{}, Layout<Int<Tiling::kExperts>>{}));

template <bool HasMax>
__global__ void __launch_bounds__(128, 1) epilogue_kernel(__grid_constant__ moe_gate::Arguments const args, int tiles) {
  using Epilogue = moe_gate::TensorMemoryEpilogue<moe_gate::TopKSoftmaxNode<Rule, Tiling>, Memory<HasMax>>;
  __shared__ typename Epilogue::TensorStorage shared;
  moe_gate::wait_for_previous_kernel();
  Epilogue epilogue(args, shared);
  for (int tile = blockIdx.x, stage = 0; tile < tiles; tile += gridDim.x) {
    uint32_t first = stage % 2 * Tiling::kExperts;
    for (int i = threadIdx.x; i < Tiling::kTokens * Tiling::kExperts; i += blockDim.x) {
      int row = i / Tiling::kExperts, expert = i % Tiling::kExperts, token = tile * Tiling::kTokens + row;
      bool given = token < args.tokens && expert < Rule::kExperts;
      float logit = given ? static_cast<float const*>(args.x)[token * args.x_stride + expert] : 1e30f;  // would win
      cell(first + Tile{}(row, expert)) = logit;
    }
    auto accumulator = make_tensor(make_tmem_ptr<float>(first), make_layout(Tile{}, Layout<_1>{}));
    stage = get<2>(epilogue.template store<false>({}, {}, {}, {}, Pipeline{first}, stage, 0, 0, make_coord(tile), 0, 0,
                                                  accumulator, shared));
  }
}

}  // namespace stand_in

namespace moe_gate {

struct StandIn {
  int has_max;
};

// `args.x` holds float32 logits.
cudaError_t launch_stand_in(Queue queue, Arguments const& args, StandIn const& card) {
  int tiles = round_up(ceil_div(args.tokens, Tiling::kTokens), Tiling::kAcross);
  auto kernel = card.has_max ? stand_in::epilogue_kernel<true> : stand_in::epilogue_kernel<false>;
  kernel<<<stand_in::kCtas, 128, 0, queue.stream>>>(args, tiles);
  MOE_TRY(cudaGetLastError());
  return launch_totals<Rule>(queue, args, tiles);
}

// How many loads have taken a maximum since the last call.
MOE_EXPORT int take_loads_with_max() {
  int count = -1, zero = 0;
  cudaMemcpyFromSymbol(&count, stand_in::loads_with_max, sizeof(count));
  cudaMemcpyToSymbol(stand_in::loads_with_max, &zero, sizeof(zero));
  return count;
}

}  // namespace moe_gate
