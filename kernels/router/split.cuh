// Small and middle batches, which have too few tiles of tokens to fill the card: a tile's work is also cut along the
// hidden dimension and along the experts.
//
//   1. Each CTA leaves its partial logits, [tokens, experts], in its own shared memory.
//   2. The CTAs of a cluster deal out the tokens. Each sums its tokens' slices, in order, from the others' memory.
//   3. If the cluster spans all experts, each CTA selects for its tokens. If the experts are scattered over several
//      clusters, the sums go through L2, and whichever CTA completes a token's row selects for it.
#pragma once

#include "common/cluster.cuh"
#include "common/scheduler.cuh"
#include "router/selector.cuh"
#include "router/split_mainloop.cuh"

namespace moe_gate {

// Chosen by moe_gate/cuda/schedule.py.
struct SplitSchedule {
  int tile_tokens;   // 8, 16, 32, 64 or 128
  int tile_experts;  // 64, 128, 192 or 256
  int splits;        // slices of the hidden dimension
  int scattered;     // a cluster holds one tile of experts, not all
  int stages;
  int warpgroups;  // at least tile_experts / 64; the rest only sum and select
  int packed;      // several tokens to a warp, for throughput; else one, for latency
};

using SplitCounters = CounterPool<64, 4096>;
static __device__ SplitCounters split_counters;

struct SplitParams {
  CUtensorMap weight, x;
  Arguments args;
  SplitSchedule schedule;
  TileGrid grid;
  int cluster, weight_rows;
  int sums_offset, scratch_offset;  // in the buffers, once the mainloop has finished with them
  unsigned* counters;
};

template <class Rule, Dtype kOperands>
struct SplitKernel {
  static constexpr int kExperts = Rule::kExperts, kMaxThreads = 4 * 128 + 32;
  static constexpr int kPitch = round_up(kExperts, 32) + 8;  // of the summed rows
  using WholeWarp = StridedRow<32, kExperts>;
  using Packed = StridedRow<lanes_for(kExperts, 24), kExperts>;
  using Tables = ExpertTables<Rule, WholeWarp::kColumns>;
  using Scheduler = SingleTileScheduler;

  // The buffers follow, on the boundary that the swizzle needs.
  struct alignas(1024) Shared {
    Pipeline pipeline;
    Tables tables;
  };

  SplitParams const& params;
  Shared& shared;
  char* buffers;
  Tile tile;

  MOE_DEVICE void run() const {
    auto const& schedule = params.schedule;
    int rank = blockIdx.x % params.cluster;
    int present = least(schedule.tile_tokens, params.args.tokens - first_token());
    int owned = ceil_div(most(present - rank, 0), params.cluster);  // tokens rank, rank + cluster, ...
    multiply();

    Rows rows{partial(), partial_pitch(), owned, first_token() + rank};
    if (params.cluster == 1 && !schedule.scattered) {
      __syncthreads();
    } else {
      cluster::publish_shared();
      rows.data = reinterpret_cast<float*>(buffers + params.sums_offset), rows.pitch = kPitch;
      if (schedule.scattered) {
        rows.data = params.args.workspace + int64_t(rows.first_token) * kPitch, rows.pitch = params.cluster * kPitch;
      }
      sum_slices(rows, rank);
      cluster::arrive();
      if (!schedule.scattered) __syncthreads();
    }

    int record = tile.row * params.cluster + rank;
    bool selects = !schedule.scattered ? true
                   : owned == 0        ? tile.column == 0
                                       : arrives_last(params.counters + record, params.grid.columns);
    if (selects && Packed::kLanes < 32 && schedule.packed) select<Packed>(rows, record);
    else if (selects) select<WholeWarp>(rows, record);
    // Our shared memory must outlive the others' reads.
    if (params.cluster > 1 || schedule.scattered) cluster::wait();
  }

 private:
  // The logits of the tokens that this CTA owns, in shared or global memory.
  struct Rows {
    float* data;
    int pitch, count, first_token;
  };

  MOE_DEVICE int first_token() const { return tile.row * params.schedule.tile_tokens; }
  MOE_DEVICE float* partial() const { return reinterpret_cast<float*>(buffers); }
  MOE_DEVICE int partial_pitch() const { return params.schedule.tile_experts + 4; }  // transposes without conflicts

  // Step 1. The last warp loads, and the others fill the tables while the first stage is on its way.
  MOE_DEVICE void multiply() const {
    auto const& schedule = params.schedule;
    int steps = ceil_div(params.args.hidden, kTileDepth);
    int first_step = steps * tile.split / schedule.splits, end_step = steps * (tile.split + 1) / schedule.splits;
    SplitMainloop<kOperands> mainloop{params.weight, params.x, shared.pipeline, buffers,
                                    schedule.stages, params.weight_rows, schedule.tile_tokens,
                                    tile.column * schedule.tile_experts, first_token(),
                                    first_step, end_step - first_step};
    int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0), math_warpgroups = schedule.tile_experts / 64;
    bool loads = warpgroup == schedule.warpgroups;
    if (loads) mainloop.initialize(math_warpgroups);
    __syncthreads();
    if (threadIdx.x == 0) mainloop.prefetch_weight(tile.row, params.grid.rows);
    if (threadIdx.x == 32) prefetch_map(params.x);
    if (threadIdx.x == 64) prefetch_map(params.weight);
    wait_for_previous_kernel();

    if (!loads) shared.tables.fill(params.args, 0, {int(threadIdx.x), 128 * schedule.warpgroups});
    else if (elect_one()) mainloop.produce();
    __syncwarp();
    if (warpgroup >= math_warpgroups) return;
    switch (schedule.tile_tokens) {
      case 8: return accumulate<8>(mainloop, warpgroup);
      case 16: return accumulate<16>(mainloop, warpgroup);
      case 32: return accumulate<32>(mainloop, warpgroup);
      case 64: return accumulate<64>(mainloop, warpgroup);
      default: return accumulate<128>(mainloop, warpgroup);
    }
  }

  template <int Tokens>
  MOE_DEVICE void accumulate(SplitMainloop<kOperands> const& mainloop, int warpgroup) const {
    float sums[Tokens / 2];
    mainloop.template consume<Tokens>(warpgroup, sums);
    sync_threads<1>(2 * params.schedule.tile_experts);  // the stages become `partial`
    int lane = threadIdx.x % 32, pitch = partial_pitch();
    float* first = partial() + lane % 4 * 2 * pitch + threadIdx.x / 32 * 16 + lane / 4;
    MOE_UNROLL
    for (int i = 0; i < Tokens / 2; ++i) first[(i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = sums[i];
  }

  // Step 2. A thread takes four experts of one token, and keeps several slices in flight.
  MOE_DEVICE void sum_slices(Rows const& rows, int rank) const {
    constexpr int kInFlight = 8, kAll = ceil_div(kExperts, 4);
    auto const& schedule = params.schedule;
    unsigned per_tile = schedule.tile_experts / 4, first = schedule.scattered ? tile.column * per_tile : 0;
    unsigned width = schedule.scattered ? least(per_tile, kAll - first) : kAll;
    for (unsigned item = threadIdx.x; item < rows.count * width; item += blockDim.x) {
      unsigned row = item / width, quad = item % width;
      float const* source = partial() + (row * params.cluster + rank) * partial_pitch() + quad % per_tile * 4;
      int first_peer = quad / per_tile * schedule.splits;
      float4 sum{};
      for (int done = 0; done < schedule.splits; done += kInFlight) {
        float4 slices[kInFlight] = {};
        MOE_UNROLL
        for (int s = 0; s < kInFlight; ++s) {
          if (done + s < schedule.splits) slices[s] = cluster::load(cluster::twin(source, first_peer + done + s));
        }
        MOE_UNROLL
        for (float4 slice : slices) sum = {sum.x + slice.x, sum.y + slice.y, sum.z + slice.z, sum.w + slice.w};
      }
      *reinterpret_cast<float4*>(rows.data + row * rows.pitch + (first + quad) * 4) = sum;
    }
  }

  // Step 3.
  template <class Row>
  MOE_DEVICE void select(Rows const& rows, int record) const {
    using Select = Selector<Rule, Row, Tables>;
    Alone alone;
    auto* scratch = reinterpret_cast<typename Select::Scratch*>(buffers + params.scratch_offset);
    Select selector(params.args, shared.tables, scratch, {int(threadIdx.x), int(blockDim.x)}, alone);
    int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    for (int first = warp * Row::kRowsPerWarp; first < rows.count; first += blockDim.x / Row::kLanes) {
      int row = first + Row::row_in_warp();
      float const* logits = rows.data + least(row, rows.count - 1) * rows.pitch;
      float z[Row::kValues];
      MOE_UNROLL
      for (int i = 0; i < Row::kValues; ++i) z[i] = Row::within(i, 0, kExperts) ? logits[Row::column(i)] : 0.f;
      selector.route(z, row < rows.count ? rows.first_token + row * params.cluster : params.args.tokens);
    }
    selector.write_record(record, [] { __syncthreads(); });
  }
};

// 96 registers let a decode CTA of two warpgroups share its SM with the next launch's.
template <class Rule, Dtype kOperands>
__global__ void __maxnreg__(96) split_kernel(__grid_constant__ SplitParams const params) {
  using Kernel = SplitKernel<Rule, kOperands>;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  typename Kernel::Scheduler work(params.grid, blockIdx.x, gridDim.x);
  Kernel{params, shared, memory + sizeof(shared), work.tile()}.run();
}

template <class Rule, Dtype kOperands>
cudaError_t launch_split(Arguments const& args, SplitSchedule const& schedule) {
  using Kernel = SplitKernel<Rule, kOperands>;
  SplitParams params{{}, {}, args, schedule};
  params.grid = {ceil_div(args.tokens, schedule.tile_tokens), ceil_div(Rule::kExperts, schedule.tile_experts), schedule.splits};
  params.cluster = schedule.splits * (schedule.scattered ? 1 : params.grid.columns);
  params.weight_rows = least(schedule.tile_experts, round_up(Rule::kExperts, 8));
  MOE_TRY(encode_tiles(params.weight, {args.weight, Rule::kExperts, args.hidden, args.weight_stride}, params.weight_rows));
  MOE_TRY(encode_tiles(params.x, {args.x, args.tokens, args.hidden, args.x_stride}, schedule.tile_tokens));
  if (schedule.scattered) {
    // The workspace is [tokens, kPitch] floats and then a spare set of counters.
    auto* spare = reinterpret_cast<unsigned*>(args.workspace + int64_t(args.tokens) * Kernel::kPitch);
    MOE_TRY(SplitCounters::borrow(split_counters, args.queue, spare, params.counters));
  }

  int threads = 128 * schedule.warpgroups + 32;
  int summed = schedule.scattered || params.cluster == 1 ? 0 : ceil_div(schedule.tile_tokens, params.cluster);
  int scratch = schedule.packed ? sizeof(WarpScratch<Rule, typename Kernel::Packed>)
                                : sizeof(WarpScratch<Rule, typename Kernel::WholeWarp>);
  params.sums_offset = schedule.tile_tokens * (schedule.tile_experts + 4) * sizeof(float);
  params.scratch_offset = params.sums_offset + summed * Kernel::kPitch * sizeof(float);
  int overrun = schedule.tile_experts - params.weight_rows;
  int mainloop_bytes = (schedule.stages * (params.weight_rows + schedule.tile_tokens) + overrun) * kTileRowBytes;
  int bytes = sizeof(typename Kernel::Shared) + most(mainloop_bytes, params.scratch_offset + threads / 32 * scratch);

  Geometry geometry{Kernel::Scheduler::ctas(params.grid, 0), threads, bytes, params.cluster};
  MOE_TRY((launch<split_kernel<Rule, kOperands>>(geometry, args.queue, params)));
  return launch_totals<Rule>(args, params.grid.rows * params.cluster);
}

// How many clusters of `size` CTAs, one to an SM, the card holds at once. That depends on which SMs it lacks.
template <class Rule, Dtype kOperands>
cudaError_t resident_clusters(int device, int size, int& clusters) {
  MOE_TRY((prepare<split_kernel<Rule, kOperands>>(device)));
  LaunchConfig config({size, 128, 200 * 1024, size}, nullptr);
  return cudaOccupancyMaxActiveClusters(&clusters, split_kernel<Rule, kOperands>, &config);
}

}  // namespace moe_gate
