"""Hopper's grouped GEMMs on sorted rows, where integer operands give one right answer."""

import pytest
import torch
from expert_cases import TILINGS, check_exactly, tiled
from hypothesis import given
from hypothesis import strategies as st
from layers import GPU

from moe_gate.ops.experts.grouped import grouped_linear, is_fused
from moe_gate.ops.experts.operators import gemm_linear

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs"),
    [
        ([1], 8, 8),
        ([0, 0, 0], 64, 64),
        ([0, 37, 0, 8, 9, 1], 2880, 200),
        (list(range(1, 132, 7)), 136, 520),
        ([2500, 0, 257], 1160, 2312),
        ([0] * 1022 + [199, 1], 24, 40),
    ],
    ids=["smallest", "all_idle", "few", "every_length", "bands", "last_of_1024"],
)
def test_products_are_exact(counts, inputs, outputs, transposed, tiling):
    with tiled(tiling):
        check_exactly(gemm_linear, counts, inputs, outputs, transposed)


@given(
    st.lists(st.integers(0, 11) | st.integers(0, 600), min_size=1, max_size=40),
    st.integers(1, 90),
    st.integers(1, 70),
    st.booleans(),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_products_of_any_shape_are_exact(counts, input_packs, output_packs, transposed, dtype):
    check_exactly(gemm_linear, counts, 8 * input_packs, 8 * output_packs, transposed, dtype)


def test_weights_past_two_billion_elements():
    weight = torch.zeros(33, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    weight[-1].fill_diagonal_(2)
    rows, offsets = GPU.normal(2, 8192), torch.tensor([0] * 32 + [2], device="cuda", dtype=torch.int32)
    for layout in weight, weight.mT:
        assert torch.equal(gemm_linear(rows, layout, offsets), 2 * rows)
    (gradient,) = torch.autograd.grad(gemm_linear(rows[:1], weight.requires_grad_(), offsets // 2), weight, rows[1:])
    assert torch.equal(gradient[-1], torch.outer(rows[1], rows[0]))


def test_who_gets_the_kernel():
    weight, offsets = GPU.normal(8, 32, 16).requires_grad_(), torch.arange(8, device="cuda", dtype=torch.int32)
    assert (
        type(grouped_linear(GPU.normal(7, 16), weight, offsets, "cutlass").grad_fn).__name__ == "GroupedLinearBackward"
    )
    assert all(is_fused(each, "auto") for each in (weight.mT, weight[:, :24], weight.half()))
    assert not is_fused(weight, "torch")
    for other in weight.float(), weight.cpu(), GPU.normal(8, 32, 12), GPU.normal(1025, 8, 8):
        assert not is_fused(other, "auto")
