// Middle batches, which have too few tiles of tokens to fill the card: a cluster shares each tile of tokens, cut along
// the experts and along the hidden dimension.
//
//   1. Each CTA leaves its partial logits, [tokens, experts], in its own shared memory.
//   2. Each CTA owns a block of the tokens, and the others copy their rows of that block to its shared memory.
//   3. It sums the slices of each of its tokens, in order, and selects.
//
// TMA takes several times longer to fill a row beyond the end of a matrix than to load one. So the last tile of
// tokens, and of experts, is moved back to end with the matrix, and what it shares with the one before is ignored.
//
// A CTA arrives on the cluster's barrier twice: to say that its inbox may be written, and to say that the copies into
// it have ended, so that their senders may exit. Both arrivals are relaxed, which by PTX's memory model orders no
// access to memory. They need to publish no data, though. The first follows `Barrier::publish` and, where the inbox
// lies over the stages, a __syncthreads after their last read. The second follows a wait that saw the copies complete.
// A releasing arrival would add MEMBAR.ALL.GPU, which waits for the warp's stores to global memory, in every warp.
#pragma once

#include "common/cluster.cuh"
#include "router/selector.cuh"
#include "router/split_mainloop.cuh"

namespace moe_gate {

// Chosen by moe_gate/cuda/router/schedule.py. The shared memory is laid out by split.py beside it.
struct SplitSchedule {
  int tile_tokens;   // a multiple of 16: up to 160, or 128 where a float32 weight's terms take registers
  int tile_experts;  // 64, 128 or 192
  int splits;        // slices of the hidden dimension
  int stages;
  int warps;        // four for each 64 experts, one that loads, and up to 16 in all: every warp selects
  int packed;       // several tokens to a warp, for throughput; else one, for latency
  int weight_rows;  // of a stage
  int stage_bytes;
  int pitch;                         // floats in a row of partial logits
  int inbox_offset, scratch_offset;  // in the buffers, once the mainloop has finished with them
  int inbox_is_spare;                // it lies past the stages, so a CTA can send while the others still multiply
  int shared_bytes;
};

// Copies between SMs take about as long as selecting, so a block goes in batches and the two overlap.
constexpr int kBatches = 4;

// The grid is tiles of tokens by slices by tiles of experts, and a cluster spans the last two.
struct SplitParams {
  CUtensorMap weight, x;
  SplitSchedule schedule;
  int steps, longer_slices;  // of a slice; the first few have one more
  Divisor tile_experts, batch_tokens;
  int cluster, block_tokens, prefetched_steps;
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

  // Our rows of another CTA's tokens. It is worked out while the first stage is on its way.
  struct alignas(16) Delivery {
    cluster::Copy copy;
    int bytes;
  };

  // The buffers follow, on the boundary that the swizzle needs.
  struct alignas(1024) Shared {
    SplitRing ring;
    Barrier arrived[kBatches];
    Delivery deliveries[16];  // to the CTA that is 1, 2, ... after ours
    int blocks[16 + 3];       // `block_offset` of each sender, for our own tokens; `sum_slices` reads on past the last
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
    if (params.cluster > 1) exchange();
    else __syncthreads();
    if constexpr (kInference) select<Row>(params.args.for_inference());
    else select<Row>(params.args);
    if (params.cluster > 1) cluster::wait();  // our shared memory must outlive the copies from it
  }

 private:
  MOE_DEVICE int rank() const { return blockIdx.z * params.schedule.splits + blockIdx.y; }
  MOE_DEVICE int first_new_token() const { return blockIdx.x * params.schedule.tile_tokens; }
  MOE_DEVICE int first_token() const { return least(first_new_token(), params.last_token_tile); }
  MOE_DEVICE int first_expert(int tile) const {
    return least(tile * params.tile_experts.value, params.last_expert_tile);
  }
  MOE_DEVICE int pitch() const { return params.schedule.pitch; }
  MOE_DEVICE int row_bytes() const { return pitch() * sizeof(float); }
  MOE_DEVICE float* partial() const { return reinterpret_cast<float*>(buffers); }

  MOE_DEVICE int tokens_of(int owner) const {
    int present = least(params.schedule.tile_tokens, params.args.tokens - first_token());
    return most(0, least(params.block_tokens, present - owner * params.block_tokens));
  }

  MOE_DEVICE int bytes_of(int owner, int batch) const {
    int batch_tokens = params.batch_tokens.value;
    return most(0, least(batch_tokens, tokens_of(owner) - batch * batch_tokens)) * row_bytes();
  }

  // Where, in the owner's buffers, the sender's rows of the owner's tokens lie.
  MOE_DEVICE int block_offset(int sender, int owner) const {
    int size = params.block_tokens * row_bytes();
    return sender == owner ? owner * size : params.schedule.inbox_offset + (sender - (sender > owner)) * size;
  }

  // Step 1. The last warp loads, and the others fill the tables while the first stage is on its way.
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
                      params.steps + (slice < params.longer_slices)};
    int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), warpgroup = warp / 4,
        math_warpgroups = schedule.tile_experts / 64;
    if (__builtin_expect(warp == schedule.warps - 1, true)) {  // All wait for this warp, so its code comes first.
      if (elect_one()) mainloop.initialize(math_warpgroups);
      __syncwarp();
      if (schedule.inbox_is_spare) cluster::arrive();
      arrive_threads<1>(blockDim.x);
      wait_for_previous_kernel();
      if (elect_one()) mainloop.produce();
      __syncwarp();
      return;
    }
    Tables::prefetch(params.args, threadIdx.x);
    mainloop.prefetch_weight(params.args, kExperts, params.prefetched_steps, blockIdx.x, gridDim.x, blockDim.x - 32);
    if (warp == 0 && elect_one()) {
      for (Barrier& batch : shared.arrived) batch.initialize(1);
      for (int batch = 0; batch < kBatches; ++batch)
        shared.arrived[batch].arrive_expecting((params.cluster - 1) * bytes_of(rank(), batch));
      Barrier::publish();
    }
    if (warp == 1) plan_exchange(threadIdx.x % 32);
    if (schedule.inbox_is_spare) cluster::arrive();
    wait_for_previous_kernel();
    shared.tables.template fill<128>(params.args, 0, {int(threadIdx.x), int(blockDim.x) - 32});
    sync_threads<1>(blockDim.x);
    if (warpgroup < math_warpgroups) accumulate<16>(mainloop, warpgroup);
  }

  MOE_DEVICE void plan_exchange(int lane) const {
    if (lane >= params.cluster) return;
    shared.blocks[lane] = block_offset(lane, rank());
    int owner = rank() + lane - (rank() + lane < params.cluster ? 0 : params.cluster);
    char *source = buffers + block_offset(owner, owner), *target = buffers + block_offset(rank(), owner);
    shared.deliveries[lane] = {cluster::Copy::to(owner, source, target, shared.arrived),
                               tokens_of(owner) * row_bytes()};
  }

  template <int Tokens>
  MOE_DEVICE void accumulate(Mainloop const& mainloop, int warpgroup) const {
    if constexpr (Tokens < (Rule::kFloat32Weight ? 128 : 160)) {
      if (params.schedule.tile_tokens > Tokens) return accumulate<Tokens + 16>(mainloop, warpgroup);
    }
    float sums[Tokens / 2];
    mainloop.template consume<Tokens>(warpgroup, sums);
    sync_threads<2>(2 * params.schedule.tile_experts);  // the stages become `partial`
    int lane = threadIdx.x % 32;
    float* first = partial() + lane % 4 * 2 * pitch() + threadIdx.x / 32 * 16 + Mainloop::row_of_lane();
    MOE_UNROLL
    for (int i = 0; i < Tokens / 2; ++i) first[(i / 4 * 8 + i % 2) * pitch() + i / 2 % 2 * 8] = sums[i];
  }

  // Step 2. Warp w sends to the CTA that is w + 1 after ours, so that no CTA gets all its copies at once.
  MOE_DEVICE void exchange() const {
    cluster::prepare_copies();
    if (!params.schedule.inbox_is_spare) cluster::arrive();
    cluster::wait();
    MOE_NO_UNROLL
    for (int after = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0) + 1; after < params.cluster;
         after += params.schedule.warps) {
      auto [copy, bytes] = Delivery(shared.deliveries[after]);
      int whole = params.batch_tokens.value * row_bytes();
      if (!elect_one()) continue;
      MOE_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) {
        if (bytes > batch * whole) copy.start(batch * whole, least(whole, bytes - batch * whole), batch);
      }
    }
  }

  // Step 3.
  template <class Row>
  MOE_DEVICE void select(Arguments const& args) const {
    using Select = Selector<Rule, Row, Tables>;
    Alone alone;
    auto* scratch = reinterpret_cast<typename Select::Scratch*>(buffers + params.schedule.scratch_offset);
    Select selector(args, shared.tables, scratch, {int(threadIdx.x), int(blockDim.x)}, alone);
    int owned = tokens_of(rank()), warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    // A warp tells the cluster as soon as it has all that it needs, so that the last wait costs nothing.
    int step = blockDim.x / Row::kLanes;
    if (params.cluster > 1 && warp * Row::kRowsPerWarp >= owned) cluster::arrive();
    MOE_NO_UNROLL
    for (int first = warp * Row::kRowsPerWarp; first < owned; first += step) {
      int row = first + Row::row_in_warp();
      float z[Row::kValues] = {};
      if (params.cluster > 1) {
        shared.arrived[first / params.batch_tokens].wait(0);
        if (first + step >= owned) cluster::arrive();
      }
      sum_slices<Row>(least(row, owned - 1), z);
      int token = first_token() + rank() * params.block_tokens + row;
      selector.route(z, row < owned && token >= first_new_token() ? token : args.tokens);
    }
    // Once would do. But in a cluster, racecheck misses the first barrier after one that only some warps took part in.
    selector.write_record(blockIdx.x * params.cluster + rank(), [] { __syncthreads(), __syncthreads(); });
  }

  template <class Row>
  MOE_DEVICE void sum_slices(int row, float (&z)[Row::kValues]) const {
    constexpr int kWidth = Row::kVector, kVectors = Row::kValues / kWidth;
    int senders[kVectors], offsets[kVectors];
    MOE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      int expert = Row::within(v * kWidth, 0, kExperts) ? Row::column(v * kWidth) : 0;
      int column = kExperts <= 64 ? 0 : expert / params.tile_experts;
      senders[v] = column * params.schedule.splits;
      offsets[v] = row * row_bytes() + (expert - (kExperts <= 64 ? 0 : first_expert(column))) * int(sizeof(float));
    }
    // A lone warp would wait for each slice in turn, so a short row takes several at once.
    constexpr int kAtOnce = Row::kValues <= 8 ? 4 : Row::kValues <= 16 ? 2 : 1;
    MOE_NO_UNROLL
    for (int first = 0; first < params.schedule.splits; first += kAtOnce) {
      Vector<kWidth> parts[kAtOnce][kVectors] = {};
      MOE_UNROLL
      for (int n = 0; n < kAtOnce * kVectors; ++n) {
        int split = n / kVectors, v = n % kVectors;
        char const* part = buffers + shared.blocks[senders[v] + first + split] + offsets[v];
        if (split == 0 || first + split < params.schedule.splits)
          parts[split][v] = *reinterpret_cast<Vector<kWidth> const*>(part);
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
  params.batch_tokens = round_up(ceil_div(params.block_tokens, kBatches), 4);  // a warp's tokens are in one batch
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
