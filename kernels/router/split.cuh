// Middle batches, which have too few tiles of tokens to fill the card: a cluster shares each tile of tokens, cut along
// the experts and along the hidden dimension.
//
//   1. Each CTA leaves its partial logits, [tokens, experts], in its own shared memory.
//   2. Each CTA owns a block of the tokens. It reads their rows from the CTAs that hold them.
//   3. It sums the slices of each of its tokens, in order, and selects.
//
// TMA takes several times longer to fill a row beyond the end of a matrix than to load one. So the last tile of
// tokens, and of experts, is moved back to end with the matrix, and what it shares with the one before is ignored.
//
// A CTA arrives on the cluster's barrier twice: to say that its partial logits may be read, and to say that it has read
// the others', so that they may exit.
#pragma once

#include "common/cluster.cuh"
#include "router/selector.cuh"
#include "router/split_mainloop.cuh"
#include "router/wide_wgmma.cuh"

namespace moe_gate {

// Chosen by moe_gate/cuda/router/schedule.py. The shared memory is laid out by split.py beside it.
struct SplitSchedule {
  int tile_tokens;   // see `accumulate`
  int tile_experts;  // 64, 128 or 192, a warpgroup to each 64; or 256 on two warpgroups, with 32 to 96 tokens
  int splits;        // slices of the hidden dimension
  int stages;
  int warps;        // those that multiply, one that loads, and up to 16 in all: every warp selects
  int packed;       // several tokens to a warp, for throughput; else one, for latency
  int weight_rows;  // of a stage
  int stage_bytes;
  int pitch;           // floats in a row of partial logits
  int scratch_offset;  // in the buffers, once the mainloop has finished with them
  int shared_bytes;
};

// Arrives on the cluster's barrier, once the warp's accesses to shared memory have ended. A plain release would also
// wait for a trip to L2, but the fence that does not is new in CUDA 12.8.
MOE_DEVICE void arrive_after_shared_accesses() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster::arrive();
#else
  cluster::arrive_releasing();
#endif
}

// Reads the shared memory of the cluster's CTA `rank`.
template <int Width>
MOE_DEVICE Vector<Width> read_from(int rank, uint32_t address) {
  Vector<Width> v;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  if constexpr (Width == 4) {
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
                 : "r"(address));
  } else if constexpr (Width == 2) {
    asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];" : "=f"(v.at[0]), "=f"(v.at[1]) : "r"(address));
  } else {
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(v.at[0]) : "r"(address));
  }
  return v;
}

// The grid is tiles of tokens by slices by tiles of experts, and a cluster spans the last two.
struct SplitParams {
  CUtensorMap weight, x;
  SplitSchedule schedule;
  int steps, longer_slices;  // of a slice; the first few have one more
  Divisor tile_experts;
  int cluster, block_tokens, math_warpgroups, prefetched_steps;
  Eviction eviction;
  int last_token_tile, last_expert_tile;  // where they start
  Arguments args;
};

// `Config` has kOperands, and the room that the layout leaves for `Shared` and a warp's scratch: kHeaderBytes and
// kScratchBytes.
template <class Rule, class Config>
struct SplitKernel {
  static constexpr int kExperts = Rule::kExperts;
  using WholeWarp = LoadedRow<Rule, 32>;
  using Packed = LoadedRow<Rule, lanes_for(kExperts, 32)>;
  using Tables = ExpertTables<Rule, most(WholeWarp::kColumns, Packed::kColumns)>;
  using Mainloop = SplitMainloop<Config::kOperands, Rule::kFloat32Weight>;

  // The buffers follow, on the boundary that the swizzle needs.
  struct alignas(1024) Shared {
    SplitRing ring;
    Tables tables;
  };

  static_assert(sizeof(Shared) <= Config::kHeaderBytes);
  static_assert(most(sizeof(WarpScratch<Rule, Packed>), sizeof(WarpScratch<Rule, WholeWarp>)) <= Config::kScratchBytes);

  SplitParams const& params;
  Shared& shared;
  char* buffers;

  template <class Row, bool kInference>
  MOE_DEVICE void run() const {
    multiply();
    // The cluster's barrier also publishes the tables, but racecheck does not see that.
    if (!kInference || Rule::kSelectionBias || params.args.bias) __syncthreads();
    arrive_after_shared_accesses();
    if constexpr (kInference) select<Row>(params.args.for_inference());
    else select<Row>(params.args);
    cluster::wait();  // our shared memory must outlive the reads of it
  }

 private:
  MOE_DEVICE int rank() const { return blockIdx.z * params.schedule.splits + blockIdx.y; }
  MOE_DEVICE int first_new_token() const { return (gridDim.x - 1 - blockIdx.x) * params.schedule.tile_tokens; }
  MOE_DEVICE int first_token() const { return least(first_new_token(), params.last_token_tile); }
  MOE_DEVICE int first_expert(int tile) const {
    return least(tile * params.tile_experts.value, params.last_expert_tile);
  }
  MOE_DEVICE int pitch() const { return params.schedule.pitch; }
  MOE_DEVICE int row_bytes() const { return pitch() * sizeof(float); }
  MOE_DEVICE float* partial() const { return reinterpret_cast<float*>(buffers); }

  // Step 1. The last warp loads, and the warps that do not multiply fill the tables.
  MOE_DEVICE void multiply() const {
    auto const& schedule = params.schedule;
    int slice = blockIdx.y;
    Mainloop mainloop{params.weight,
                      params.x,
                      shared.ring,
                      buffers,
                      schedule.stages,
                      schedule.weight_rows,
                      schedule.stage_bytes,
                      schedule.stage_bytes,
                      first_expert(blockIdx.z),
                      first_token(),
                      slice * params.steps + least(slice, params.longer_slices),
                      params.steps + (slice < params.longer_slices),
                      params.eviction};
    int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), math_threads = 128 * params.math_warpgroups;
    if (__builtin_expect(warp == schedule.warps - 1, true)) {  // All wait for this warp, so its code comes first.
      if (elect_one()) mainloop.initialize(params.math_warpgroups);
      __syncwarp();
      arrive_threads<1>(math_threads + 32);
      wait_for_previous_kernel();
      if (elect_one()) mainloop.produce();
      __syncwarp();
    } else {
      mainloop.prefetch_weight(params.args, kExperts, params.prefetched_steps, blockIdx.x, gridDim.x, blockDim.x - 32);
      Tables::prefetch(params.args, threadIdx.x);
      wait_for_previous_kernel();
    }
    if (32 * warp >= math_threads)
      return shared.tables.template fill<32>(params.args, 0,
                                             {int(threadIdx.x) - math_threads, int(blockDim.x) - math_threads});
    sync_threads<1>(math_threads + 32);
    if constexpr (kExperts > 192 && !Rule::kFloat32Weight) {
      if (schedule.tile_experts == 256) return accumulate<2, 96>(mainloop, warp / 4);
    }
    accumulate<1, Rule::kFloat32Weight ? 128 : 200>(mainloop, warp / 4);
  }

  // The warpgroup has `Blocks` of 64 experts. Tokens come in steps of 8 for one block of a 16-bit weight, and else of
  // 16. `partial` has room for a multiple of 16. Each size takes its own code, and that of the small ones comes first.
  template <int Blocks, int MostTokens>
  MOE_DEVICE void accumulate(Mainloop const& mainloop, int warpgroup) const {
    float sums[Blocks][MostTokens / 2];
    int tokens = params.schedule.tile_tokens;
    int lane = threadIdx.x % 32, expert = warpgroup * Blocks * 64 + threadIdx.x / 32 % 4 * 16 + Mainloop::row_of_lane();
    float* first = partial() + lane % 4 * 2 * pitch() + expert;
    if constexpr (Blocks > 1 || Rule::kFloat32Weight)
      mainloop.template consume<16 * Blocks, MostTokens, 16>(tokens, warpgroup, sums);
    else if (tokens <= 80) mainloop.template consume<8, 80>(tokens, warpgroup, sums);
    else mainloop.template consume<88, MostTokens>(tokens, warpgroup, sums);
    sync_threads<2>(128 * params.math_warpgroups);  // the stages become `partial`
    MOE_UNROLL
    for (int i = 0; i < MostTokens / 2; ++i) {
      if (i % 8 == 0 && i > 0 && 2 * i >= tokens) break;
      MOE_UNROLL
      for (int b = 0; b < Blocks; ++b) first[(i / 4 * 8 + i % 2) * pitch() + 64 * b + i / 2 % 2 * 8] = sums[b][i];
    }
  }

  // Steps 2 and 3.
  template <class Row>
  MOE_DEVICE void select(Arguments const& args) const {
    using Select = Selector<Rule, Row, Tables>;
    Alone alone;
    auto* scratch = reinterpret_cast<typename Select::Scratch*>(buffers + params.schedule.scratch_offset);
    Select selector(args, shared.tables, scratch, {int(threadIdx.x), int(blockDim.x)}, alone);
    // The last warps take the first tokens. Those that did not multiply are already waiting for them.
    int place = params.schedule.warps - 1 - __shfl_sync(kWholeWarp, threadIdx.x / 32, 0),
        step = blockDim.x / Row::kLanes;
    int begin = rank() * params.block_tokens + place * Row::kRowsPerWarp;
    int end = least((rank() + 1) * params.block_tokens, least(params.schedule.tile_tokens, args.tokens));
    Sources<Row> sources = find_sources<Row>();
    // A warp tells the cluster as soon as it has all that it needs, so that the last wait costs nothing.
    if (begin >= end) cluster::wait(), cluster::arrive();
    MOE_NO_UNROLL
    for (int first = begin; first < end; first += step) {
      int row = first + Row::row_in_warp();
      float z[Row::kValues] = {};
      if (first == begin) cluster::wait();  // only now, behind all the set-up of this loop
      sum_slices<Row>(sources, least(row, end - 1), z);
      // The fence covers only our own shared memory. The reads of the others' have ended, since the sums needed them.
      if (first + step >= end) arrive_after_shared_accesses();
      int token = first_token() + row;
      selector.route(z, row < end && token >= first_new_token() ? token : args.tokens);
    }
    // Once would do. But in a cluster, racecheck misses the first barrier after one that only some warps took part in.
    selector.write_record(blockIdx.x * params.cluster + rank(), [] { __syncthreads(), __syncthreads(); });
  }

  // For each of a lane's vectors: the CTA that holds its first slice, and its bytes from the start of a row there.
  template <class Row>
  struct Sources {
    int holders[Row::kValues / Row::kVector], offsets[Row::kValues / Row::kVector];
  };

  template <class Row>
  MOE_DEVICE Sources<Row> find_sources() const {
    Sources<Row> sources;
    MOE_UNROLL
    for (int v = 0; v < Row::kValues / Row::kVector; ++v) {
      int expert = Row::within(v * Row::kVector, 0, kExperts) ? Row::column(v * Row::kVector) : 0;
      int column = kExperts <= 64 ? 0 : expert / params.tile_experts;
      sources.holders[v] = column * params.schedule.splits;
      sources.offsets[v] = (expert - (kExperts <= 64 ? 0 : first_expert(column))) * int(sizeof(float));
    }
    return sources;
  }

  template <class Row>
  MOE_DEVICE void sum_slices(Sources<Row> const& sources, int row, float (&z)[Row::kValues]) const {
    constexpr int kWidth = Row::kVector, kVectors = Row::kValues / kWidth;
    uint32_t start = shared_address(buffers) + row * row_bytes();
    // A lone warp would wait for each slice in turn, so a short row takes several at once.
    constexpr int kAtOnce = Row::kValues <= 4 ? 8 : Row::kValues <= 8 ? 4 : Row::kValues <= 16 ? 2 : 1;
    __builtin_assume(params.schedule.splits > 0);
    MOE_NO_UNROLL
    for (int first = 0; first < params.schedule.splits; first += kAtOnce) {
      Vector<kWidth> parts[kAtOnce][kVectors] = {};
      MOE_UNROLL
      for (int n = 0; n < kAtOnce * kVectors; ++n) {
        int split = n / kVectors, v = n % kVectors;
        if (split == 0 || first + split < params.schedule.splits)
          parts[split][v] = read_from<kWidth>(sources.holders[v] + first + split, start + sources.offsets[v]);
      }
      MOE_UNROLL
      for (int n = 0; n < kAtOnce * Row::kValues; ++n) {
        int i = n % Row::kValues;
        z[i] += parts[n / Row::kValues][i / kWidth].at[i % kWidth];
      }
    }
  }
};

// Each way to select is its own kernel. A model's other layers push our code out of the L2, and then whatever lies
// beyond a kernel's first 64 KB or so takes microseconds to fetch.
template <class Rule, class Config, class Row, bool kInference>
__global__ void __launch_bounds__(512, 1) split_kernel(__grid_constant__ SplitParams const params) {
#ifdef __CUDA_ARCH__  // or the host's pass would instantiate the whole kernel too
  using Kernel = SplitKernel<Rule, Config>;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  Kernel{params, shared, memory + sizeof(shared)}.template run<Row, kInference>();
#endif
}

template <class Rule, class Config, class Row>
cudaError_t launch_split_as(Geometry const& geometry, Queue queue, SplitParams const& params) {
  if constexpr (!Rule::kHistogram) {
    if (params.args.is_inference()) return launch<split_kernel<Rule, Config, Row, true>>(geometry, queue, params);
  }
  return launch<split_kernel<Rule, Config, Row, false>>(geometry, queue, params);
}

template <class Rule, class Config>
cudaError_t launch_split(Queue queue, Arguments const& args, SplitSchedule const& schedule) {
  using Kernel = SplitKernel<Rule, Config>;
  int rows = ceil_div(args.tokens, schedule.tile_tokens), columns = ceil_div(Rule::kExperts, schedule.tile_experts);
  int steps = ceil_div(args.hidden, kTileDepth);
  SplitParams params{{}, {}, schedule, steps / schedule.splits, steps % schedule.splits, schedule.tile_experts};
  params.args = args;
  params.last_token_tile = most(0, args.tokens - schedule.tile_tokens);
  params.last_expert_tile = most(0, round_up(Rule::kExperts, 4) - schedule.tile_experts);  // rows are read in fours
  params.cluster = columns * schedule.splits;
  params.block_tokens = ceil_div(schedule.tile_tokens, params.cluster);
  params.math_warpgroups = schedule.tile_experts == 256 ? 2 : schedule.tile_experts / 64;
  params.eviction = token_eviction(args.tokens, args.hidden, columns);
  params.prefetched_steps = Kernel::Mainloop::prefetched_steps(Rule::kExperts) / schedule.splits;
  MOE_TRY(Kernel::Mainloop::encode(params.weight, params.x, args, Rule::kExperts, schedule.weight_rows,
                                   schedule.tile_tokens));

  Geometry geometry{dim3(rows, schedule.splits, columns), 32 * schedule.warps, schedule.shared_bytes,
                    dim3(1, schedule.splits, columns)};
  if (schedule.packed) MOE_TRY((launch_split_as<Rule, Config, typename Kernel::Packed>(geometry, queue, params)));
  else MOE_TRY((launch_split_as<Rule, Config, typename Kernel::WholeWarp>(geometry, queue, params)));
  return launch_totals<Rule>(queue, args, rows * params.cluster);
}

}  // namespace moe_gate
