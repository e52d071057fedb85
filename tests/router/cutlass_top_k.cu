// CUTLASS's own top-K softmax epilogue, as a second opinion on ours. It writes a dense [tokens, experts] matrix.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cute;
using Element = cutlass::bfloat16_t;
using Rows = cutlass::layout::RowMajor;

template <int Experts, int TopK>
int dense(Element const* x, Element const* weight, float* result, int tokens, int hidden) {
  using Tile = Shape<_64, Int<cute::max(Experts, 16)>, _64>;
  using Cluster = Shape<_1, _1, _1>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, decltype(take<0, 2>(Tile{})), float, float,
      void, Rows, 4, float, Rows, 4, cutlass::epilogue::TmaWarpSpecialized,
      cutlass::epilogue::fusion::LinCombTopKSoftmaxCol<TopK, float, float>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, Rows, 8, Element, cutlass::layout::ColumnMajor, 8,
      float, Tile, Cluster, _4, cutlass::gemm::KernelTmaWarpSpecialized>::CollectiveOp;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>>;

  auto stride = [](int64_t width) { return make_stride(width, _1{}, int64_t(0)); };
  typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                     {tokens, Experts, hidden, 1},
                                     {x, stride(hidden), weight, stride(hidden)},
                                     {{}, nullptr, stride(Experts), result, stride(Experts)}};
  cutlass::Status status = Gemm::can_implement(arguments);
  return int(status == cutlass::Status::kSuccess ? Gemm{}.run(arguments) : status);
}

extern "C" __attribute__((visibility("default"))) int top_k_softmax(Element const* x, Element const* weight,
                                                                    float* result, int tokens, int hidden, int top_k) {
  return (top_k == 2 ? dense<8, 2> : dense<128, 4>)(x, weight, result, tokens, hidden);
}
