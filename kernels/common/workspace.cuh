// Zeroed device memory at no cost per launch, for kernels that leave it zeroed.
#pragma once

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "common/launch.cuh"

namespace moe_gate {

// Launches that may overlap never share a slab. Each stream has its own, and so has each stream of each captured
// graph, since two graphs captured on one stream can be replayed on two. A graph's slabs come back when it is
// destroyed. Graphs whose caller promises never to replay them at once share their slabs, which never come back.
template <int Bytes>
struct alignas(256) WorkspacePool {
  char bytes[Bytes];

  // `pool` is a __device__ variable. `slab` is null if the pool has run out.
  static cudaError_t borrow(WorkspacePool const& pool, Queue queue, int size, void*& slab, bool graphs_share = false) {
    unsigned long long owner = 0;
    cudaStreamCaptureStatus capture;
    cudaGraph_t graph = nullptr;
    MOE_TRY(cudaStreamGetCaptureInfo(queue.stream, &capture, &owner, &graph));
    bool capturing = capture != cudaStreamCaptureStatusNone;
    // A destroyed stream's handle can be reused while its work still runs; its id cannot.
    if (!capturing) MOE_TRY(cudaStreamGetId(queue.stream, &owner));
    else if (graphs_share) owner = kAllGraphs;
    Lease lease{queue.device, ceil_pow2(most(size, 16384)), capturing, owner, queue.stream};

    std::unique_lock lock(registry().mutex);
    auto found = registry().leased.find(lease);
    slab = found == registry().leased.end() ? nullptr : found->second;
    if (slab) return cudaSuccess;
    lock.unlock();  // CUDA's own thread takes it to return a slab, so we hold it across no call into CUDA

    void* base;
    MOE_TRY(cudaGetSymbolAddress(&base, pool));
    slab = lend(lease, static_cast<char*>(base));
    if (!slab || !capturing || graphs_share) return cudaSuccess;
    cudaUserObject_t user_object;
    MOE_TRY(cudaUserObjectCreate(&user_object, new Lease(lease), release, 1, cudaUserObjectNoDestructorSync));
    return cudaGraphRetainUserObject(graph, user_object, 1, cudaGraphUserObjectMove);
  }

 private:
  static constexpr unsigned long long kAllGraphs = ~0ull;
  using Lease = std::tuple<int, int, bool, unsigned long long, cudaStream_t>;  // device, size, capturing, owner, stream

  struct Registry {
    std::mutex mutex;
    std::map<Lease, void*> leased;
    std::map<std::pair<int, int>, std::vector<void*>> returned;  // by device and size
    std::map<int, int> used;                                     // by device
  };

  static Registry& registry() {
    static Registry& registry = *new Registry;  // never destroyed: a graph may outlive the process's statics
    return registry;
  }

  static void* lend(Lease const& lease, char* base) {
    std::lock_guard lock(registry().mutex);
    int device = std::get<0>(lease), size = std::get<1>(lease), &used = registry().used[device];
    auto& spare = registry().returned[{device, size}];
    if (spare.empty()) {
      if (size > Bytes - used) return nullptr;
      spare.push_back(base + used);
      used += size;
    }
    auto [entry, fresh] = registry().leased.try_emplace(lease, spare.back());
    if (fresh) spare.pop_back();
    return entry->second;
  }

  static void CUDART_CB release(void* user_object) {
    auto* lease = static_cast<Lease*>(user_object);
    std::lock_guard lock(registry().mutex);
    if (auto entry = registry().leased.extract(*lease)) {
      registry().returned[{std::get<0>(*lease), std::get<1>(*lease)}].push_back(entry.mapped());
    }
    delete lease;
  }
};

}  // namespace moe_gate
