"""`LowRank` adapters on every path, against a loop in float64 that merges them into the weights."""

from contextlib import nullcontext

import pytest
import torch
from expert_cases import as_on_other_cards, check_layer, make_layer
from hypothesis import given
from hypothesis import strategies as st
from layers import CPU, GPU, assert_rows_close
from quantized_cases import FORMATS, quantized_layer

from moe_gate import LowRank, grouped_linear

FUSED = pytest.mark.gpu, pytest.mark.hopper


@pytest.fixture(params=["torch", pytest.param("fused", marks=FUSED), pytest.param("steps", marks=pytest.mark.gpu)])
def place(request):
    with as_on_other_cards() if request.param == "steps" else nullcontext():
        yield {"torch": CPU, "fused": GPU, "steps": GPU._replace(backend="auto")}[request.param]


def make_lora(place, shape, rank, dtype=torch.float32, like_peft=False):
    """It changes the projection by about half of its size. In PEFT's `b`, the experts lie innermost."""
    experts, outputs, inputs = shape
    a = (place.normal(experts, rank, inputs, seed=6) * 4).round() / 32
    b = (place.normal(experts, outputs, rank, seed=7) * 4).round() / 32
    b = b.permute(1, 2, 0).contiguous().permute(2, 0, 1) if like_peft else b
    return LowRank(a.to(dtype).requires_grad_(), b.to(dtype).requires_grad_(), 4 / rank**0.5)


def with_adapters(place, layer, up_rank, down_rank, **options):
    ranks = {"up_lora": (layer.up_proj, up_rank), "down_lora": (layer.down_proj, down_rank)}
    return layer._replace(
        **{name: make_lora(place, w.shape, rank, **options) for name, (w, rank) in ranks.items() if rank}
    )


@pytest.mark.parametrize("ranks", [(1, 1), (16, 16), (7, 0), (0, 20), (64, 33), (256, 130), (300, 32)], ids=str)
def test_any_rank(place, ranks):
    layer = make_layer(place, place.routing(199, 3, 5, keep=0.7), 72, 264, trained=[0, 1])
    check_layer(place, with_adapters(place, layer, *ranks, like_peft=True), 6)


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_experts(place, name):
    layer = quantized_layer(place, place.routing(199, 3, 5, keep=0.7), name, bias=True)
    check_layer(place, with_adapters(place, layer, 16, 5), 24 if name == "fp8" else 6)


@given(st.data())
def test_any_options(place, data):
    tokens, rank = data.draw(st.sampled_from([0, 1, 37, 300])), data.draw(st.integers(1, 40))
    options = {name: data.draw(st.booleans()) for name in ("bias", "weigh_inputs", "transposed")}
    options |= {"activation": data.draw(st.sampled_from(["swiglu", "gelu"]))}
    options |= {"trained": data.draw(st.sets(st.integers(0, 5))), "dtype": torch.float16}
    layer = make_layer(place, place.routing(tokens, 2, 7, keep=0.8), **options)
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    layer = with_adapters(place, layer, rank, rank + 1, dtype=dtype, like_peft=data.draw(st.booleans()))
    for index in data.draw(st.sets(st.integers(0, 3), max_size=3)):
        layer.factors[index].requires_grad_(False)
    check_layer(place, layer, 16 if dtype == torch.bfloat16 else 6)


def test_grouped_linear_takes_an_adapter(place):
    rows, weight = place.normal(45, 72).requires_grad_(), place.normal(3, 40, 72, seed=1) / 8
    offsets, lora = torch.tensor([7, 7, 41], dtype=torch.int32, device=place.device), make_lora(place, weight.shape, 5)
    merged = weight.double() + lora.scale * lora.b.double() @ lora.a.double()
    results = (
        grouped_linear(rows, offsets, weight, lora=lora, backend=place.backend),
        grouped_linear(rows.double(), offsets, merged, backend="torch"),
    )
    ours, expected = ((y, *torch.autograd.grad(y, (rows, lora.a, lora.b), y.detach())) for y in results)
    for each, other in zip(ours, expected, strict=True):
        assert_rows_close(each.flatten(1).bfloat16(), other.flatten(1), 6)


def test_bad_adapters_are_named():
    layer = make_layer(CPU, CPU.routing(3, 2, 4))
    a, b = torch.zeros(4, 2, 72), torch.zeros(4, 80, 2)
    for message, make in {
        "a is a list": lambda: LowRank([], b),
        r"b is torch.int64 \[4, 80, 2\]": lambda: LowRank(a, b.long()),
        r"a is torch.float32 \[2, 72\]": lambda: LowRank(a[0], b),
        "rank, the second size, must be at least 1": lambda: LowRank(a[:, :0], b),
        r"b has shape \[4, 2, 80\], but must be \[4, outputs, 2\]": lambda: LowRank(a, b.mT),
        "scale=nan": lambda: LowRank(a, b, torch.nan),
        "up_lora is a tuple": lambda: (a, b),
        r"up_lora.a has shape \[4, 2, 8\], but must be \[4, 2, 72\]": lambda: LowRank(a[..., :8], b),
        r"up_lora.b has shape \[4, 40, 2\], but must be \[4, 80, 2\]": lambda: LowRank(a, b[:, :40]),
        "up_lora.b is on meta": lambda: LowRank(a, b.to("meta")),
    }.items():
        with pytest.raises(ValueError, match=message):
            layer._replace(up_lora=make()).run("torch")
    frozen = make_layer(CPU, CPU.routing(3, 2, 4), trained=[])
    with pytest.raises(ValueError, match="out cannot be given"):
        frozen._replace(up_lora=LowRank(a.requires_grad_(), b)).run("torch", out=frozen.x)


def test_a_compiled_call_has_one_graph(place):
    layer = with_adapters(place, make_layer(place, place.routing(37, 2, 4), trained=[0, 1]), 16, 3, like_peft=True)

    def run():
        adapters = {
            name: LowRank(each.a, each.b, each.scale) for name, each in zip(layer._fields[-2:], layer[-2:], strict=True)
        }
        return layer._replace(**adapters).run(place.backend)

    results = [each() for each in (run, torch.compile(run, fullgraph=True, backend="aot_eager"))]
    eager, compiled = ((y, *torch.autograd.grad(y, layer.leaves, torch.ones_like(y))) for y in results)
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)
