// The library for 16-bit weights: both GEMMs, the decode kernels, the gradient of a bias and the adapters' kernels.
// `Config` has Format.
#pragma once

#include "experts/decode.cuh"
#include "experts/dense/bias_gradient.cuh"
#include "experts/dense/mainloop.cuh"
#include "experts/dense/producer.cuh"
#include "experts/gemm.cuh"
#include "experts/lora/narrow.cuh"
#include "experts/lora/rows.cuh"

namespace moe_gate::experts {

template <Dtype kOperands>
struct Dense {
  static constexpr Dtype kDtype = kOperands;
  static constexpr bool kIsQuantized = false, kPairs = true, kHasRowsOnM = false, kScalesActivations = false;
  static constexpr int kDepth = kTileDepth, kBlockBytes = dense::kBlockBytes, kRowBytes = kTileRowBytes;
  static constexpr int kMostRows = experts::kMostRows;
  static constexpr Registers kRegisters{64, 160};

  template <Form kForm>
  using WeightLoader = dense::WeightLoader<kForm>;
  template <Form kForm>
  using ActivationLoader = dense::ActivationLoader<kForm>;
  template <Form kForm>
  using Mainloop = dense::Mainloop<kDtype, kForm>;
  using Decoder = dense::Decoder<kDtype>;

  // The activations need no preparing.
  struct Ready {
    uint4 values;

    template <class Place>
    MOE_DEVICE void store(int pack, Place place) const {
      *reinterpret_cast<uint4*>(place(16 * pack)) = values;
    }
  };
  static MOE_DEVICE Ready prepare(uint4 pack) { return {pack}; }
};

template <class Config, Form kForm>
cudaError_t launch_dense(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  Params params = make_params(args, tiling);
  MOE_TRY(dense::encode_weights<kForm>(params.weights, args));
  params.copies_activations = kForm == Form::kWide && !args.order;
  if (params.copies_activations)
    MOE_TRY(encode_tiles(params.activations, {args.activations, args.rows, args.inputs, args.inputs}, tiling.rows));
  if (args.rank) MOE_TRY(dense::encode_adapter(params));
  // Only the light epilogues empty the staging quickly enough to do with one.
  bool is_light = args.epilogue == Epilogue::kStore || (params.is_plain_swiglu && args.epilogue == Epilogue::kActivate);
  params.stagings = is_light || kForm == Form::kNarrow ? 1 : 2;
  return launch_gemm<typename Config::Format, kForm>(queue, params);
}

template <class Config>
cudaError_t launch_linear(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  if (tiling.blocks <= kBlocks<Form::kNarrow>) return launch_dense<Config, Form::kNarrow>(queue, args, tiling);
  return launch_dense<Config, Form::kWide>(queue, args, tiling);
}

template <class Config>
cudaError_t launch_weight_gradient(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  return launch_dense<Config, Form::kWeightGradient>(queue, args, tiling);
}

}  // namespace moe_gate::experts
