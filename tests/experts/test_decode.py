"""The decode kernels give the bits of the grouped GEMMs."""

import subprocess
import sys

import pytest
import torch
from expert_cases import make_layer, tiled, without_cached_launches
from hypothesis import given
from hypothesis import strategies as st
from layers import GPU
from quantized_cases import FORMATS, quantized_layer

from moe_gate import Activation, QuantizedWeight
from moe_gate.cuda.experts import decode

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
every_format = pytest.mark.parametrize("name", [None, *FORMATS])
GPT_OSS = Activation(alpha=1.702, limit=1.4, shift=1.0, interleaved=True)


def layer_of(name, routing, hidden, intermediate, **options):
    """Off the grid, so that every sum rounds."""
    make = (lambda *given, **more: quantized_layer(*given[:2], name, *given[2:], **more)) if name else make_layer
    layer = make(GPU, routing, hidden, intermediate, trained=(), **options)
    x = GPU.normal(*layer.x.shape, dtype=layer.x.dtype).masked_fill(layer.x.isnan(), torch.nan)
    return layer._replace(x=x)


def check(layer, stages=None, **options):
    with tiled("longest"):
        expected = layer.run("cutlass", **options)
    calls, launch = [], decode.DecodeLaunches.launch
    with without_cached_launches() as patch:
        patch.setattr(decode.DecodeLaunches, "launch", lambda *given: calls.append(launch(*given)))
        if stages:
            patch.setattr(decode, "choose_stages", lambda *_: decode.Stages(*stages))
        y = layer.run("cutlass", **options)
    assert len(calls) == 1
    assert y.isfinite().all()
    assert torch.equal(y, expected)


@every_format
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "gelu", GPT_OSS], ids=str)
@pytest.mark.parametrize(("bias", "weigh_inputs"), [(False, False), (True, False), (True, True)])
def test_every_activation(name, activation, bias, weigh_inputs):
    options = {"activation": activation, "bias": bias, "weigh_inputs": weigh_inputs}
    check(layer_of(name, GPU.routing(2, 3, 24, keep=0.8), 2880, 352, **options))


@every_format
@given(
    st.tuples(st.integers(1, 5), st.integers(1, 16)),
    st.tuples(st.integers(1, 70), st.integers(1, 30)),
    st.tuples(st.integers(2, 6), st.integers(1, 2), st.integers(1, 5), st.sampled_from([0, 116736])),
    st.sampled_from(["swiglu", "relu2", GPT_OSS]),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_any_shape_and_stages(name, slots, sizes, stages, activation, dtype):
    routing = GPU.routing(*slots, 3, keep=0.8, index_dtype=torch.int32)
    sizes = [n * (32 if name else 8) for n in sizes]
    check(
        layer_of(name, routing.replace(weights=routing.weights.to(dtype)), *sizes, activation=activation, dtype=dtype),
        stages,
    )


@every_format
def test_an_expert_map_and_a_checkpoints_other_dtypes(name):
    routing = GPU.routing(1, 10, 20)
    routing.indices[0, 3] = -1
    layer = layer_of(name, GPU.routing(1, 10, 4), 416, 192, bias=True)._replace(routing=routing)
    if name:
        layer = layer._replace(up_bias=layer.up_bias.float() * 1.001, down_bias=layer.down_bias.float() * 1.001)
    if name == "fp8":
        exponents = (layer.up_proj.scales.log2() + 127).to(torch.uint8)
        layer = layer._replace(up_proj=QuantizedWeight(layer.up_proj.data, exponents))
    check(layer, expert_map=torch.arange(20, device="cuda") % 5 - 1)


@pytest.mark.parametrize(("name", "cause"), [(None, "must be in [0, num_experts)"), ("fp8", "CUDA error")])
def test_a_stray_id_stops_the_device(name, cause):
    program = f"""
import torch, moe_gate
weights = [torch.ones(4, n, 32, device="cuda").bfloat16() for n in (64, 32)]
weights = [moe_gate.QuantizedWeight.quantize(each, {name!r}) if {name!r} else each for each in weights]
routing = moe_gate.Routing(torch.ones(1, 2, device="cuda"), torch.tensor([[1, 4]], device="cuda"), 4)
moe_gate.apply_experts(torch.ones(1, 32, device="cuda").bfloat16(), routing, *weights, backend="cutlass").cpu()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert cause in result.stdout + result.stderr
