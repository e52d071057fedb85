"""`QuantizedWeight` as a value: its formats, its checks, and quantising."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import CPU
from quantized_cases import FORMATS, FP8, expanded, random_weight

from moe_gate import QuantizedWeight, Routing, apply_experts, grouped_linear

every_format = pytest.mark.parametrize("name", FORMATS)
sizes = st.integers(1, 9).map(lambda n: 32 * n)


@every_format
@given(sizes, sizes, st.booleans())
def test_dequantize_follows_the_format(name, outputs, inputs, halves):
    weight = random_weight(name, 2, 2 * outputs, inputs, halves=halves and name == "fp8")
    assert (weight.format, weight.shape) == (name, (2, 2 * outputs, inputs))
    for dtype in torch.bfloat16, torch.float64:
        assert torch.equal(weight.dequantize(dtype), expanded(weight).to(dtype))


def test_a_checkpoints_other_dtypes_and_shapes_mean_the_same():
    weight = random_weight("mxfp4", 2, 32, 64)
    other = QuantizedWeight(weight.data.view(torch.int8).view(2, 32, 2, 16), weight.scales.view(torch.float8_e8m0fnu))
    assert torch.equal(other.dequantize(), weight.dequantize())
    assert other.nbytes == 2 * 32 * (32 + 2)
    weight = random_weight("fp8", 2, 160, 160)
    exponents = (weight.scales.log2() + 127).to(torch.uint8)
    assert torch.equal(QuantizedWeight(weight.data, exponents).dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("outputs", "rows", "halves"), [(384, 3, False), (384, 4, True), (512, 4, False), (192, 2, None)]
)
def test_the_shape_of_the_scales_tells_whether_the_halves_have_their_own(outputs, rows, halves):
    assert QuantizedWeight(torch.zeros(1, outputs, 32, dtype=FP8), torch.ones(1, rows, 1)).halves is halves


def test_a_use_that_cannot_tell_the_tiling_asks_for_it():
    stated = random_weight("fp8", 1, 192, 32, halves=True)
    weight, offsets = QuantizedWeight(stated.data.clone(), stated.scales.clone()), torch.ones(1).int()
    for use in (
        weight.dequantize,
        lambda: weight.copy_(stated),
        lambda: weight.copy_(stated.dequantize()),
        lambda: grouped_linear(torch.ones(1, 32), offsets, weight),
    ):
        with pytest.raises(ValueError, match="can tile 192 outputs in two ways"):
            use()


@every_format
def test_a_gated_projection_needs_whole_groups_in_each_half(name):
    routing = Routing(torch.ones(1, 1), torch.zeros(1, 1).long(), 1)
    with pytest.raises(ValueError, match="intermediate size 80 must be a multiple of 32"):
        apply_experts(torch.ones(1, 32), routing, random_weight(name, 1, 160, 32), torch.ones(1, 32, 80))


@every_format
def test_transposed_floats_are_quantised_as_their_copy_is(name):
    floats = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0)).mT
    got, expected = (QuantizedWeight.quantize(each, name).dequantize() for each in (floats, floats.contiguous()))
    assert torch.equal(got, expected)


@pytest.mark.parametrize(("name", "error"), [("fp8", 0.03), ("mxfp4", 0.13), ("int4", 0.11)])
@given(sizes, sizes, st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_quantize_is_close(name, error, outputs, inputs, dtype):
    tensor = CPU.normal(2, outputs, inputs, dtype=dtype) * torch.tensor([1, 1e-2], dtype=dtype)[:, None, None]
    again = QuantizedWeight.quantize(tensor, name).dequantize(torch.float64)
    assert ((again - tensor).flatten(1).norm(dim=1) < error * tensor.double().flatten(1).norm(dim=1)).all()


def test_mxfp4_rounds_to_the_nearest_even_code_and_keeps_what_it_holds():
    tensor = torch.zeros(1, 32, 32)
    tensor[0, 0, :9] = torch.tensor([7.9, 0.25, 0.75, 1.25, 1.75, -2.5, 3.5, 5, 5.1])
    assert QuantizedWeight.quantize(tensor, "mxfp4").dequantize()[0, 0, :9].tolist() == [6, 0, 1, 1, 2, -2, 4, 4, 6]
    held = random_weight("mxfp4", 2, 32, 64).dequantize()
    assert torch.equal(QuantizedWeight.quantize(held, "mxfp4").dequantize(), held)


@given(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), st.integers(0, 99))
def test_int4_that_was_expanded_gets_its_codes_back(dtype, seed):
    held = QuantizedWeight.quantize(CPU.normal(2, 32, 64, dtype=dtype, seed=seed), "int4")
    again = QuantizedWeight.quantize(held.dequantize(dtype), "int4")
    assert torch.equal(again.data, held.data)
    torch.testing.assert_close(again.scales, held.scales, rtol=torch.finfo(held.scales.dtype).eps, atol=0)


@every_format
def test_data_without_its_scales_is_named(name):
    with pytest.raises(ValueError, match=r"QuantizedWeight\(data, scales\)"):
        grouped_linear(torch.ones(1, 32), torch.ones(1).int(), random_weight(name, 1, 32, 32).data)


@every_format
def test_zeros_stay_zeros_and_nan_is_refused(name):
    weight = QuantizedWeight.quantize(torch.zeros(2, 32, 32), name)
    spoilt = torch.ones(2, 32, 32)
    spoilt[1, 3, 5] = torch.nan
    for each in spoilt, torch.full((2, 32, 32), 1e300, dtype=torch.float64):
        with pytest.raises(ValueError, match="NaN or an infinity"):
            weight.copy_(each)
    assert not weight.dequantize().any()


@every_format
def test_copies(name, tmp_path):
    weight, other = (random_weight(name, 2, 64, 32, seed=seed) for seed in (0, 1))
    torch.save(weight, path := tmp_path / "weight.pt")
    address, before = weight.data.data_ptr(), [copy.deepcopy(weight), torch.load(path, weights_only=False)]
    assert all(torch.equal(each.dequantize(), weight.dequantize()) for each in before)
    assert weight.copy_(other).data.data_ptr() == address
    assert torch.equal(weight.dequantize(), other.dequantize())
    assert weight.to("meta").dequantize().shape == (2, 64, 32)
    with pytest.raises(ValueError, match=r"other has shape \[2, 32, 32\], but must be \[2, 64, 32\]"):
        weight.copy_(random_weight(name, 2, 32, 32))
    with pytest.raises(ValueError, match=f"but must be {name} with"):
        weight.copy_(random_weight(FORMATS[FORMATS.index(name) - 1], 2, 64, 32))


@pytest.mark.parametrize(
    ("data", "scales", "cause"),
    [
        ((torch.bfloat16, 2, 32, 32), (torch.float32, 2, 1, 1), "data has dtype torch.bfloat16, but must be"),
        ((FP8, 32, 32), (torch.float32, 1, 1), r"must be \[experts, outputs, inputs\]"),
        ((FP8, 2, 40, 32), (torch.float32, 2, 1, 1), "40 outputs and 32 inputs, but both must be multiples of 32"),
        (
            (FP8, 2, 32, 32),
            (torch.bfloat16, 2, 1, 1),
            "scales has dtype torch.bfloat16, but for fp8 must be torch.float32",
        ),
        ((FP8, 2, 384, 32), (torch.float32, 2, 384, 1), r"must be \[2, 3, 1\] or \[2, 4, 1\]"),
        ((torch.uint8, 2, 32, 32), (torch.float32, 2, 32, 2), "for mxfp4 must be torch.uint8 or"),
        ((torch.uint8, 2, 32, 32), (torch.uint8, 2, 32, 1), r"must be \[2, 32, 2\]"),
        ((torch.int32, 2, 32, 8), (torch.float32, 2, 32, 2), "for int4 must be torch.bfloat16 or torch.float16"),
    ],
)
def test_bad_tensors_are_named(data, scales, cause):
    with pytest.raises(ValueError, match=cause):
        QuantizedWeight(*(torch.zeros(shape, dtype=dtype) for dtype, *shape in (data, scales)))


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "int4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_largest_floats_stay_finite(name, dtype):
    floats = torch.full((1, 32, 32), torch.finfo(dtype).max, dtype=dtype)
    floats[:, ::2] *= -1
    rounded = QuantizedWeight.quantize(floats, name).dequantize(dtype)
    assert ((rounded.double() / floats.double() - 1).abs() <= 0.25).all()
