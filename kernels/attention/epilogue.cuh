// Writing a tile's result. Each warp does its own 16 rows, and waits for no other.
#pragma once

#include "attention/mainloop.cuh"

namespace moe_gate::attention {

// Where a row of the tile belongs.
struct Destination {
  bool exists;
  int position, head;

  MOE_DEVICE Destination(Params const& params, Work const& work, int row) {
    int within = row / params.pack;
    exists = within < work.queries;
    position = work.first_query + within;
    head = work.head + row - within * params.pack.value;
  }

  MOE_DEVICE int64_t in_out(Arguments const& args, int batch) const {
    return int64_t((batch * args.length() + position) * args.heads() + head) * args.value_dim();
  }
  MOE_DEVICE int in_lse(Arguments const& args, int batch) const {
    return (batch * args.heads() + head) * args.length() + position;
  }
};

// One split's rows, in float32. Four lanes fill a sector as they are.
template <int Values>
MOE_DEVICE void store_partial_rows(Params const& params, Work const& work, float const (&sums)[Values]) {
  Arguments const& args = params.args;
  float* part = args.partial_out + work.split * args.output_rows() * args.value_dim() + threadIdx.x % 4 * 2;
  MOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    Destination to(params, work, row_of_thread(half));
    float* row = part + to.in_out(args, work.batch);
    MOE_UNROLL
    for (int i = 0; i < Values / 4; ++i) {
      float2 pair{sums[4 * i + 2 * half], sums[4 * i + 2 * half + 1]};
      if (to.exists && 8 * i < args.value_dim()) *reinterpret_cast<float2*>(row + 8 * i) = pair;
    }
  }
}

// A row that saw no key gets zeros, and a log-sum-exp of -inf or its sink.
template <class Config>
MOE_DEVICE void store_result(Params const& params, Work const& work, Attended<Config::kValueDim> const& result,
                             Storage<Config>& storage) {
  Arguments const& args = params.args;
  float* lse = args.splits > 1 ? args.partial_lse + work.split * args.output_rows() : args.lse;
  float factors[2], rows[Config::kValueDim / 2];
  MOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    OnlineSoftmax const& softmax = result.softmax[half];
    Destination to(params, work, row_of_thread(half));
    OnlineSoftmax whole{ScaledExponent{params.scale_log2}.scaled(softmax.max), softmax.sum};
    float share = 1.f;
    if (work.has_sink) {
      float keys_max = whole.max;
      whole.merge({args.sinks[to.head], 1.f});
      share = fast_exp(keys_max - whole.finite_max());
    }
    factors[half] = whole.sum == 0.f ? 0.f : share * reciprocal(whole.sum);
    if (lse && to.exists && threadIdx.x % 4 == 0) lse[to.in_lse(args, work.batch)] = whole.log_sum_exp();
  }
  MOE_UNROLL
  for (int i = 0; i < Config::kValueDim / 2; ++i) rows[i] = result.sums[i] * factors[half_of(i)];
  if (args.splits > 1) {
    store_partial_rows(params, work, rows);
  } else {
    store_tile<Config::kDtype>(rows, args.value_dim(), storage.out[first_row_of_warp() / 16], [&](int row) {
      Destination to(params, work, first_row_of_warp() + row);
      return RowTarget{static_cast<uint16_t*>(args.out) + to.in_out(args, work.batch), to.exists};
    });
  }
}

}  // namespace moe_gate::attention
