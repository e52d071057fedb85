// The experts for a few tokens without gradients, as in decoding. There, each microsecond that is not spent on
// streaming weights shows, so these two kernels have no sort, no scheduler and no warps with roles.
//
//   up     a CTA has one slot, and 64 outputs of its expert. It ends with the activation.
//   down   a CTA has one token and a few tiles of 16 outputs, and a warp for each slot. It ends with the weighted sum.
//
// The sums run in the order of the grouped GEMM's, so a token gets the same bits from both. Slots that share an expert
// each read its weights.
#pragma once

#include "common/slots.cuh"
#include "experts/decode_stream.cuh"

namespace moe_gate::experts {

// The fields are as in `GemmArguments`.
struct DecodeArguments {
  void const* x;  // [tokens, hidden]
  void const* routing_weights;
  void const *up_weights, *down_weights, *up_bias, *down_bias, *up_scales, *down_scales;
  void const* ids;
  bool const* kept;
  void const* expert_map;
  void* activated;  // [slots, intermediate], a workspace
  void* y;          // [tokens, hidden]
  int tokens, top_k, experts, hidden, intermediate;
  int int64_ids, mapped_experts, int64_map;
  Dtype routing_dtype;
  Activation activation;
  int weigh_inputs;
  int up_halves, up_exponent_scales, up_float32_bias, down_halves, down_exponent_scales, down_float32_bias;
  int up_stages, down_stages;
  int down_tiles;  // of 16 outputs, that a CTA takes one after another
  int up_bytes;    // of shared memory that a CTA of the up kernel takes at least, so that its CTAs spread over the SMs
};

namespace decode {

template <class Format>
struct Params {
  DecodeArguments args;
  Projection projection;
  Room<Format> room;
};

// A slot's expert, or -1 if the slot is not kept. `is_stray` is set if its id is no expert's.
MOE_DEVICE int expert_of(DecodeArguments const& args, int slot, bool& is_stray) {
  int bucket[1];
  is_stray = load_buckets(args, slot, 0, slot + 1, bucket);
  return is_stray || bucket[0] == args.experts ? -1 : bucket[0];
}

template <Dtype kDtype>
MOE_DEVICE float bias_of(Projection const& projection, int expert, int output) {
  if (!projection.bias || output >= projection.outputs) return 0.f;
  int64_t index = int64_t(expert) * projection.outputs + output;
  if (projection.float32_bias) return rounded<kDtype>(static_cast<float const*>(projection.bias)[index]);
  return load(Codec<kDtype>{}, projection.bias, index);
}

MOE_DEVICE float routing_weight(DecodeArguments const& args, int slot) {
  float weight;
  with_codec(args.routing_dtype, [&](auto codec) { weight = load(codec, args.routing_weights, slot); });
  return weight;
}

// The grid is tiles of outputs by slots.
template <class Format>
__global__ void __launch_bounds__(128, 4) up_kernel(__grid_constant__ Params<Format> const params) {
  constexpr Dtype kDtype = Format::kDtype;
  extern __shared__ __align__(1024) char shared[];
  DecodeArguments const& args = params.args;
  Activation const& activation = args.activation;
  int slot = blockIdx.y, task = 4 * blockIdx.x + threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
  int outputs = params.projection.outputs;
  bool has_halves = activation.gated && !activation.interleaved, is_stray;
  int first = task * (has_halves ? 8 : 16), second = first + (has_halves ? args.intermediate : 8);
  wait_for_previous_kernel();

  // The token's loads go first, or they would queue behind the weights.
  ColumnLoader<Format, 128, 8> token(args.x, slot / args.top_k, args.hidden, true);
  float weight = args.weigh_inputs ? routing_weight(args, slot) : 1.f;
  int expert = expert_of(args, slot, is_stray);
  if (expert < 0) return;
  Rows rows{expert, first, second, first < outputs >> has_halves};
  Products<Format> products(params.projection, params.room, rows, 1, shared);
  Columns columns = columns_in(shared, params.room, 1, 0);
  token.prepare(columns);
  __syncthreads();
  float2 bias{bias_of<kDtype>(params.projection, expert, first + quad),
              bias_of<kDtype>(params.projection, expert, second + quad)};
  float2 sums = products.next(columns);

  // With halves, values[0] is the gate and values[1] its up value. If they are interleaved, the up value is in the next
  // row, four lanes on. Without a gate, `ups` is not read.
  float values[] = {fmaf(weight, rounded<kDtype>(sums.x), bias.x), fmaf(weight, rounded<kDtype>(sums.y), bias.y)};
  float ups[] = {__shfl_down_sync(kWholeWarp, values[0], 4), __shfl_down_sync(kWholeWarp, values[1], 4)};
  if (has_halves) ups[0] = values[1];
  activate_in_place(activation, values, ups);
  if (!rows.exist || threadIdx.x % 4 || (activation.interleaved && quad % 2)) return;
  int64_t row = int64_t(slot) * args.intermediate;
  store(Codec<kDtype>{}, args.activated, row + (first + quad >> activation.interleaved), values[0]);
  if (!has_halves && second < outputs)
    store(Codec<kDtype>{}, args.activated, row + (second + quad >> activation.interleaved), values[1]);
}

// The grid is runs of tiles by tokens. For wgmma, spare warps fill the last warpgroup. It starts while the up kernel
// runs, wherever it fits beside that, and loads its first weights before it waits for that one.
template <class Format>
__global__ void __maxnreg__(104) down_kernel(__grid_constant__ Params<Format> const params) {
  constexpr Dtype kDtype = Format::kDtype;
  extern __shared__ __align__(1024) char shared[];
  DecodeArguments const& args = params.args;
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), quad = threadIdx.x % 32 / 4;
  int slot = blockIdx.y * args.top_k + least(warp, args.top_k - 1), width = 16 * params.room.tiles;
  int first = width * blockIdx.x, tiles = least(params.room.tiles, ceil_div(args.hidden - first, 16));
  bool is_stray;
  __threadfence();  // empties L1 of what an earlier call had at the ids' addresses
  float weight = args.weigh_inputs ? 1.f : routing_weight(args, slot);
  int expert = expert_of(args, slot, is_stray);
  Rows rows{most(expert, 0), first, first + 8, expert >= 0 && warp < args.top_k};
  Products<Format> products(params.projection, params.room, rows, tiles, shared);

  // A warp's results start as its biases, and its weight follows them.
  auto results = [&](int warp) { return reinterpret_cast<float*>(shared + params.room.results) + warp * (width + 1); };
  for (int i = threadIdx.x % 32; i <= width; i += 32)
    results(warp)[i] = !rows.exist ? 0.f : i == width ? weight : bias_of<kDtype>(params.projection, expert, first + i);
  Columns columns = columns_in(shared, params.room, blockDim.x / 32, warp);
  wait_for_previous_kernel();

  ColumnLoader<Format, 32, Format::kScalesActivations ? 6 : 12>(args.activated, slot, args.intermediate, rows.exist)
      .prepare(columns);
  __syncthreads();
  MOE_NO_UNROLL
  for (int tile = 0; tile < tiles; ++tile) {
    float2 sums = products.next(columns);
    float* own = results(warp) + 16 * tile + quad;
    if (threadIdx.x % 4 || !rows.exist) continue;
    own[0] = rounded<kDtype>(rounded<kDtype>(sums.x) + own[0]);
    own[8] = rounded<kDtype>(rounded<kDtype>(sums.y) + own[8]);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < least(width, args.hidden - first); i += blockDim.x) {
    float sum = 0.f;
    for (int k = 0; k < args.top_k; ++k) sum = fmaf(results(k)[width], results(k)[i], sum);
    store(Codec<kDtype>{}, args.y, int64_t(blockIdx.y) * args.hidden + first + i, sum);
  }
  if (is_stray) Format::Decoder::kIsWgmma ? __trap() : report_stray_id();  // Any call would serialise the wgmmas.
}

}  // namespace decode

template <class Config>
cudaError_t launch_decode(Queue queue, DecodeArguments const& args) {
  using namespace decode;
  using Format = typename Config::Format;
  int outputs = args.intermediate << args.activation.gated;
  int warps = round_up(args.top_k, Format::Decoder::kIsWgmma ? 4 : 1);
  decode::Params<Format> params{args};
  params.projection = {args.up_weights, args.up_scales,          args.up_bias,        outputs, args.hidden,
                       args.up_halves,  args.up_exponent_scales, args.up_float32_bias};
  params.room = {args.hidden, 1, args.up_stages, 4, 1};
  dim3 ctas(ceil_div(outputs, 64), args.tokens * args.top_k);
  MOE_TRY(launch<up_kernel<Format>>({ctas, 128, most(params.room.bytes, args.up_bytes)}, queue, params));
  params.projection = {
      args.down_weights, args.down_scales,          args.down_bias,        args.hidden, args.intermediate,
      args.down_halves,  args.down_exponent_scales, args.down_float32_bias};
  params.room = {args.intermediate, args.down_tiles, args.down_stages, warps, warps};
  return launch<down_kernel<Format>>(
      {dim3(ceil_div(args.hidden, 16 * args.down_tiles), args.tokens), 32 * warps, params.room.bytes}, queue, params);
}

}  // namespace moe_gate::experts
