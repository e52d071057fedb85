// An adapter's products that have its rank on one side. Memory is their limit, so one pass over the rows gives both:
//
//   product[row] = factor[expert] activation(row)
//   gradient[piece] = the sum over its rows of narrow[row] activation(row)^T
//
// activation(row) is as in problem.cuh. A CTA takes one piece of an expert's rows, 16 ranks and a slab of columns. Each
// of its warps has 256 of those columns, and keeps their factor and their gradient in registers.
//
// An expert's rows are in the order of their tokens, and its pieces take turns with them, 16 at a time. So all CTAs
// move through the tokens side by side, and a token that several experts gather is read from memory once.
#pragma once

#include "common/mma.cuh"
#include "experts/copies.cuh"
#include "experts/lora/factors.cuh"

namespace moe_gate::experts {

struct NarrowArguments {
  void const* activations;  // [tokens or rows, width]
  int const* offsets;
  int const* order;      // [slots]: each row's slot, or null
  void const* factor;    // [experts, rank, width], or null for no product
  void* product;         // [rows, rank]
  float* slab_products;  // room for [slabs, rows, rank], if there are several slabs
  void const* narrow;    // [rows, rank], or null for no gradient
  void* gradient;        // [pieces, rank, width]
  int rows, experts, top_k, width, rank;
  int piece_rows, slabs;
};

namespace lora {

constexpr int kStepRows = 16, kWarpColumns = 256, kMostWarps = 8, kNarrowStages = 3;
constexpr int kChunks = kWarpColumns / 16;  // of one mma's depth

// Sixteen lines of a warp's columns. Pack p of line l lies at p ^ l % 8.
struct Lines {
  uint4 packs[kStepRows][kWarpColumns / 8];

  MOE_DEVICE uint4& at(int line, int pack) { return packs[line][pack / 8 * 8 + (pack ^ line) % 8]; }

  // The words of lines 0 to 7, of lines 8 to 15, and of both again eight columns on.
  template <bool kTransposed>
  MOE_DEVICE uint4 chunk(int index) {
    return load_matrices<kTransposed>(shared_address(&at(threadIdx.x % 16, 2 * index + threadIdx.x / 16 % 2)));
  }
};

// A warp's own shared memory. Only `products` is read by other warps.
struct alignas(128) WarpStorage {
  Lines stages[kNarrowStages];
  uint4 narrow[kNarrowStages][kStepRows][2];
  float4 products[2][2][32];  // for even and odd steps
};

template <Dtype kDtype, bool kProduct, bool kGradient>
class NarrowWarp {
 public:
  MOE_DEVICE NarrowWarp(NarrowArguments const& args, Divisor top_k, WarpStorage* storages, Pieces::Piece piece)
      : args_(args),
        top_k_(top_k),
        storages_(storages),
        own_(storages[threadIdx.x / 32]),
        lane_(threadIdx.x % 32),
        first_rank_(blockIdx.x * kRankStep),
        first_column_((blockIdx.y * blockDim.x + threadIdx.x) / 32 * kWarpColumns),
        expert_(piece.expert),
        row_step_(piece.count * kStepRows) {
    Segments experts{args.offsets, args.experts, args.rows};
    first_row_ = experts.begin(expert_) + piece.index * kStepRows, end_ = experts.begin(expert_ + 1);
  }

  MOE_DEVICE void run() {
    uint4 factor[kChunks];
    float4 gradient[kChunks][2] = {};
    find_slot(first_row_);
    if constexpr (kProduct) copy_factor(own_.stages[kNarrowStages - 1]);
    commit();
    MOE_NO_UNROLL
    for (int stage = 0; stage < kNarrowStages - 1; ++stage) copy_rows(stage, first_row_ + stage * row_step_);
    if constexpr (kProduct) {
      wait<kNarrowStages - 1>();
      MOE_UNROLL
      for (int i = 0; i < kChunks; ++i) factor[i] = own_.stages[kNarrowStages - 1].template chunk<false>(i);
    }

    MOE_NO_UNROLL
    for (int step = 0, row = first_row_; row < end_; ++step, row += row_step_) {
      __syncwarp();
      copy_rows((step + kNarrowStages - 1) % kNarrowStages, row + (kNarrowStages - 1) * row_step_);
      wait<kNarrowStages - 1>();
      int stage = step % kNarrowStages;
      Lines& rows = own_.stages[stage];
      uint4 narrow;
      if constexpr (kGradient)
        narrow = load_matrices<true>(shared_address(&own_.narrow[stage][lane_ / 16 * 8 + lane_ % 8][lane_ / 8 % 2]));
      float4 product[2] = {};
      MOE_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        if constexpr (kProduct) {
          uint4 values = rows.chunk<false>(i);
          mma<kDtype>(product[0], values, {factor[i].x, factor[i].z});
          mma<kDtype>(product[1], values, {factor[i].y, factor[i].w});
        }
        if constexpr (kGradient) {
          uint4 values = rows.chunk<true>(i);
          mma<kDtype>(gradient[i][0], narrow, {values.x, values.y});
          mma<kDtype>(gradient[i][1], narrow, {values.z, values.w});
        }
      }
      if constexpr (kProduct) store_product(product, step, row);
    }
    if constexpr (kGradient) store_gradient(gradient);
  }

 private:
  static MOE_DEVICE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  template <int Pending>
  static MOE_DEVICE void wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
    __syncwarp();
  }

  // Eight lanes copy 128 bytes of a line. Line l is row `source(l)` of `matrix`, or zeros unless it is below `count`.
  template <class Source>
  MOE_DEVICE void copy_lines(Lines& target, void const* matrix, int count, Source source) const {
    int column = first_column_ + lane_ % 8 * 8;
    MOE_UNROLL
    for (int pass = 0; pass < kStepRows / 4; ++pass) {
      int line = 4 * pass + lane_ / 8;
      auto* values = static_cast<uint16_t const*>(matrix) + int64_t(source(line)) * args_.width + column;
      MOE_UNROLL
      for (int i = 0; i < kWarpColumns / 64; ++i) {
        copy_pack(shared_address(&target.at(line, lane_ % 8) + 8 * i), values + 64 * i,
                  line < count && column + 64 * i < args_.width);
      }
    }
  }

  MOE_DEVICE void copy_factor(Lines& target) const {
    copy_lines(target, args_.factor, kRankStep, [&](int line) { return expert_ * args_.rank + first_rank_ + line; });
  }

  // A step before its row is copied, so that nothing waits for it.
  MOE_DEVICE void find_slot(int first_row) {
    int row = least(first_row + lane_ % kStepRows, end_ - 1);
    slot_ = args_.order ? args_.order[row] : row;
  }

  MOE_DEVICE void copy_rows(int stage, int first_row) {
    if (first_row < end_) {
      int token = slot_ / top_k_;
      find_slot(first_row + row_step_);
      copy_lines(own_.stages[stage], args_.activations, end_ - first_row,
                 [&](int line) { return __shfl_sync(kWholeWarp, token, line); });
      if constexpr (kGradient) {
        int row = first_row + lane_ / 2;
        auto* narrow = static_cast<uint16_t const*>(args_.narrow) + int64_t(row) * args_.rank + first_rank_;
        copy_pack(shared_address(&own_.narrow[stage][lane_ / 2][lane_ % 2]), narrow + lane_ % 2 * 8, row < end_);
      }
    }
    commit();
  }

  // The last warp, which has the fewest real columns, sums all warps' products in their order.
  MOE_DEVICE void store_product(float4 const (&product)[2], int step, int first_row) const {
    int warps = blockDim.x / 32;
    own_.products[step % 2][0][lane_] = product[0], own_.products[step % 2][1][lane_] = product[1];
    __syncthreads();
    if (threadIdx.x / 32 != warps - 1) return;
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float4 sum{};
      MOE_UNROLL
      for (int warp = 0; warp < kMostWarps; ++warp) {
        float4 part = warp < warps ? storages_[warp].products[step % 2][half][lane_] : float4{};
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      auto store_pair = [&](int row, float first, float second) {
        int64_t pair = ((int64_t(blockIdx.y) * args_.rows + row) * args_.rank + first_rank_) / 2 + 4 * half + lane_ % 4;
        if (row >= end_) return;
        if (args_.slabs > 1) reinterpret_cast<float2*>(args_.slab_products)[pair] = {first, second};
        else static_cast<uint32_t*>(args_.product)[pair] = encode_pair<kDtype>(first, second);
      };
      store_pair(first_row + lane_ / 4, sum.x, sum.y), store_pair(first_row + lane_ / 4 + 8, sum.z, sum.w);
    }
  }

  // Through a stage, so that the warp stores whole lines.
  MOE_DEVICE void store_gradient(float4 const (&gradient)[kChunks][2]) const {
    Lines& lines = own_.stages[0];
    wait<0>();
    MOE_UNROLL
    for (int pack = 0; pack < 2 * kChunks; ++pack) {
      float4 sums = gradient[pack / 2][pack % 2];
      reinterpret_cast<uint32_t*>(&lines.at(lane_ / 4, pack))[lane_ % 4] = encode_pair<kDtype>(sums.x, sums.y);
      reinterpret_cast<uint32_t*>(&lines.at(lane_ / 4 + 8, pack))[lane_ % 4] = encode_pair<kDtype>(sums.z, sums.w);
    }
    __syncwarp();
    int packs = args_.width / 8, pack = first_column_ / 8 + lane_;
    if (pack >= packs) return;
    uint4* target = static_cast<uint4*>(args_.gradient) + (int64_t(blockIdx.z) * args_.rank + first_rank_) * packs;
    MOE_UNROLL
    for (int line = 0; line < kRankStep; ++line) target[line * packs + pack] = lines.at(line, lane_);
  }

  NarrowArguments const& args_;
  Divisor top_k_;
  WarpStorage* storages_;
  WarpStorage& own_;
  int lane_, first_rank_, first_column_, expert_, row_step_, first_row_, end_, slot_;
};

struct NarrowParams : NarrowArguments {
  Divisor slots_per_token;
};

// The grid is steps of the rank by slabs by pieces.
template <Dtype kDtype, bool kProduct, bool kGradient>
__global__ void __launch_bounds__(32 * kMostWarps, 1) narrow_kernel(__grid_constant__ NarrowParams const params) {
  extern __shared__ WarpStorage storages[];
  wait_for_previous_kernel();
  auto piece = Pieces{{params.offsets, params.experts, params.rows}, params.piece_rows}.find(blockIdx.z);
  if (piece.index < piece.count)
    NarrowWarp<kDtype, kProduct, kGradient>(params, params.slots_per_token, storages, piece).run();
}

// A thread has one pack of the product.
template <Dtype kDtype>
__global__ void __launch_bounds__(kRowThreads) sum_slabs_kernel(__grid_constant__ NarrowArguments const args) {
  Cell cell(args.rank / 8);
  wait_for_previous_kernel();
  if (cell.row >= Segments{args.offsets, args.experts, args.rows}.begin(args.experts)) return;
  float sums[8] = {};
  for (int slab = 0; slab < args.slabs; ++slab) {
    auto* part = reinterpret_cast<Vector<4> const*>(args.slab_products + int64_t(slab) * args.rows * args.rank);
    Vector<4> halves[] = {part[2 * cell.index], part[2 * cell.index + 1]};
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) sums[i] += halves[i / 4].at[i % 4];
  }
  Pack<Codec<kDtype>, true>::store(args.product, cell.index, [&](int i) { return sums[i]; });
}

}  // namespace lora

template <class Config>
cudaError_t launch_narrow(Queue queue, NarrowArguments const& args) {
  using namespace lora;
  constexpr Dtype kDtype = Config::Format::kDtype;
  int warps = ceil_div(args.width, args.slabs * kWarpColumns);
  int pieces = Pieces{{nullptr, args.experts, args.rows}, args.piece_rows}.numbers();
  Geometry geometry{dim3(args.rank / kRankStep, args.slabs, pieces), 32 * warps, warps * int(sizeof(WarpStorage))};
  NarrowParams params{args, args.top_k};
  if (!args.factor) return launch<narrow_kernel<kDtype, false, true>>(geometry, queue, params);
  if (args.narrow) MOE_TRY((launch<narrow_kernel<kDtype, true, true>>(geometry, queue, params)));
  else MOE_TRY((launch<narrow_kernel<kDtype, true, false>>(geometry, queue, params)));
  if (args.slabs == 1) return cudaSuccess;
  return launch<sum_slabs_kernel<kDtype>>(Cell::geometry(args.rows, args.rank / 8), queue, args);
}

}  // namespace moe_gate::experts
