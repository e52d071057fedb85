// An online softmax over blocks whose maxima are given, a row to each thread.
#include "common/launch.cuh"
#include "common/online_softmax.cuh"

namespace moe_gate {

constexpr int kBlocks = 4, kColumns = 32;

struct KnownMax {
  float const (*x)[kBlocks][kColumns];
  float const (*maxima)[kBlocks];
  float (*probabilities)[kBlocks][kColumns];
  float* log_sum_exp;
  int rows;
};

// The terms are kept and rescaled, as attention does with what it builds on them.
__global__ void softmax_kernel(KnownMax const params) {
  wait_for_previous_kernel();
  int row = threadIdx.x;
  auto& terms = params.probabilities[row];
  OnlineSoftmax softmax;
  for (int block = 0; block < kBlocks; ++block) {
    auto keep = [&](int i, float term) { terms[block][i] = term; };
    float rescale = softmax.update_with_max(params.x[row][block], params.maxima[row][block], keep);
    for (int i = 0; i < block * kColumns; ++i) terms[i / kColumns][i % kColumns] *= rescale;
  }
  for (int i = 0; i < kBlocks * kColumns; ++i) terms[i / kColumns][i % kColumns] /= softmax.sum;
  params.log_sum_exp[row] = softmax.log_sum_exp();
}

cudaError_t launch_softmax(Queue queue, KnownMax const& params) {
  return launch<softmax_kernel>({1, params.rows}, queue, params);
}

}  // namespace moe_gate
