// How many clusters of a given size, a CTA to an SM, the card holds at once. That depends on which SMs it lacks.
#pragma once

#include "common/launch.cuh"

namespace moe_gate {

struct ClusterQuery {
  int* clusters;  // on the host
  int size;
};

__global__ void empty_kernel() {}

// Launches nothing.
inline cudaError_t launch_cluster_query(Queue queue, ClusterQuery const& query) {
  constexpr int kFillsAnSm = 200 * 1024;
  MOE_TRY(prepare<empty_kernel>(queue.device));
  LaunchConfig config({query.size, 128, kFillsAnSm, query.size}, nullptr);
  return cudaOccupancyMaxActiveClusters(query.clusters, empty_kernel, &config);
}

}  // namespace moe_gate
