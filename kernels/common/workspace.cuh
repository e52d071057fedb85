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
// destroyed.
template <int Bytes>
struct alignas(256) WorkspacePool {
  char bytes[Bytes];

  // `pool` is a __device__ variable. `slab` is null if the pool has run out.
  static cudaError_t borrow(WorkspacePool const& pool, Queue queue, int size, void*& slab) {
    unsigned long long owner = 0;
    cudaStreamCaptureStatus capture;
    cudaGraph_t graph = nullptr;
    MOE_TRY(cudaStreamGetCaptureInfo(queue.stream, &capture, &owner, &graph));
    bool capturing = capture != cudaStreamCaptureStatusNone;
    // A destroyed stream's handle can be reused while its work still runs; its id cannot.
    if (!capturing) MOE_TRY(cudaStreamGetId(queue.stream, &owner));
    Loan loan{queue.device, ceil_pow2(most(size, 16384)), capturing, owner, queue.stream};

    std::unique_lock lock(books().mutex);
    auto found = books().lent.find(loan);
    slab = found == books().lent.end() ? nullptr : found->second;
    if (slab) return cudaSuccess;
    lock.unlock();  // CUDA's own thread takes it to return a slab, so we hold it across no call into CUDA

    void* base;
    MOE_TRY(cudaGetSymbolAddress(&base, pool));
    slab = lend(loan, static_cast<char*>(base));
    if (!slab || !capturing) return cudaSuccess;
    cudaUserObject_t receipt;
    MOE_TRY(cudaUserObjectCreate(&receipt, new Loan(loan), take_back, 1, cudaUserObjectNoDestructorSync));
    return cudaGraphRetainUserObject(graph, receipt, 1, cudaGraphUserObjectMove);
  }

 private:
  using Loan = std::tuple<int, int, bool, unsigned long long, cudaStream_t>;  // device, size, capturing, owner, stream

  struct Books {
    std::mutex mutex;
    std::map<Loan, void*> lent;
    std::map<std::pair<int, int>, std::vector<void*>> returned;  // by device and size
    std::map<int, int> used;                                     // by device
  };

  static Books& books() {
    static Books& books = *new Books;  // never destroyed: a graph may outlive the process's statics
    return books;
  }

  static void* lend(Loan const& loan, char* base) {
    std::lock_guard lock(books().mutex);
    int device = std::get<0>(loan), size = std::get<1>(loan), &used = books().used[device];
    auto& spare = books().returned[{device, size}];
    if (spare.empty()) {
      if (size > Bytes - used) return nullptr;
      spare.push_back(base + used);
      used += size;
    }
    auto [entry, fresh] = books().lent.try_emplace(loan, spare.back());
    if (fresh) spare.pop_back();
    return entry->second;
  }

  static void CUDART_CB take_back(void* receipt) {
    auto* loan = static_cast<Loan*>(receipt);
    std::lock_guard lock(books().mutex);
    if (auto entry = books().lent.extract(*loan)) {
      books().returned[{std::get<0>(*loan), std::get<1>(*loan)}].push_back(entry.mapped());
    }
    delete loan;
  }
};

}  // namespace moe_gate
