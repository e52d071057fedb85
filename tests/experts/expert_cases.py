"""What the experts' tests share: exact products, a layer's operands, and ways to force a path."""

import itertools
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from layers import GPU, assert_rows_close, kept_of
from torch import Tensor

from moe_gate import Activation, LowRank, Routing, apply_experts
from moe_gate.cuda.experts import decode, forward, gemm, tiling
from moe_gate.launch_cache import LaunchCache
from moe_gate.ops import backend as backends
from moe_gate.ops.experts import plan, verbs
from moe_gate.projection import as_projection
from moe_gate.reference.experts import as_activation

TILINGS = {
    "lone block": (1, 2**30),
    "narrow": (1, 1),
    "short": (16, 1),
    "longest short": (30, 1),
    "middle": (44, 1),
    "long": (80, 1),
    "short pair": (100, 1),
    "middle pair": (120, 1),
    "longest": (1000, 1),
}
"""A mean number of rows, and a number of SMs, for which each is chosen. Not every format has pairs or narrow tiles."""
DENSE_TILINGS = ["lone block", "narrow", "short pair", "middle pair", "longest"]
QUANTIZED_TILINGS = ["narrow", "short", "longest short", "middle", "long", "middle pair", "longest"]
HOPPER_MARKS = pytest.mark.gpu, pytest.mark.hopper


def fused(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


@contextmanager
def tiled(name, **changes):
    choose, (mean, as_if_sms) = tiling.for_linear, TILINGS[name]

    def forced(layout, epilogue, _, sms):
        return choose(layout, epilogue, mean, as_if_sms)._replace(ctas=sms, **changes)

    with without_cached_launches() as patch:
        patch.setattr(tiling, "for_linear", forced)
        patch.setattr(decode, "choose_stages", lambda *_: None)
        yield


@contextmanager
def as_on_other_cards():
    with without_cached_launches() as patch:
        patch.setattr(plan, "HOPPER", "another card")
        patch.setattr(plan, "plan", plan.plan.__wrapped__)
        patch.setattr(plan, "_cached_rank", plan._cached_rank.__wrapped__)
        patch.setattr(backends, "_remembered", backends._remembered.__wrapped__)
        yield


@contextmanager
def without_cached_launches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm, "launcher", gemm.launcher.__wrapped__)
        patch.setattr(forward, "_launches", LaunchCache())
        patch.setattr(verbs, "_checked", LaunchCache(with_gradients=True))
        yield patch


def linear_on(implementation):
    return lambda rows, offsets, weight, bias=None: implementation.linear(
        rows, offsets, as_projection(weight, bias), True
    )


def integers(*shape, dtype, seed):
    """Their products are exact in float32, so a result has one right value."""
    return (GPU.normal(*shape, seed=seed) * 2).round().to(dtype)


def check_exactly(linear, counts, inputs, outputs, transposed, dtype=torch.bfloat16, spare=3):
    """The result and both gradients, with NaN in the spare rows and in the weights of idle experts."""
    offsets, used = torch.tensor(counts, device="cuda").cumsum(0).int(), sum(counts)
    rows, d_result = (integers(used + spare, width, dtype=dtype, seed=s) for s, width in enumerate((inputs, outputs)))
    weight = integers(len(counts), outputs, inputs, dtype=dtype, seed=2)
    weight = weight.mT.contiguous().mT if transposed else weight
    rows[used:] = d_result[used:] = weight[torch.tensor(counts) == 0] = torch.nan

    result = linear(rows.requires_grad_(), offsets, weight.requires_grad_())
    d_rows, d_weight = torch.autograd.grad(result, (rows, weight), d_result)
    assert not result[used:].any()
    assert not d_rows[used:].any()
    assert d_weight.stride() == weight.stride()
    assert not d_weight[torch.tensor(counts) == 0].any()
    for expert, (begin, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if begin < end:
            x, matrix, d_y = rows[begin:end].double(), weight[expert].double(), d_result[begin:end].double()
            assert torch.equal(result[begin:end], (x @ matrix.T).to(dtype))
            assert torch.equal(d_rows[begin:end], (d_y @ matrix).to(dtype))
            assert torch.equal(d_weight[expert], (d_y.T @ x).to(dtype))


class Layer(NamedTuple):
    """The tensors that have gradients come first."""

    x: Tensor
    weights: Tensor
    up_proj: Tensor
    down_proj: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    routing: Routing
    activation: str | Activation
    weigh_inputs: bool
    up_lora: LowRank | None = None
    down_lora: LowRank | None = None

    @property
    def factors(self):
        return [factor for each in (self.up_lora, self.down_lora) if each for factor in (each.a, each.b)]

    @property
    def leaves(self):
        return [each for each in (*self[:6], *self.factors) if isinstance(each, Tensor) and each.requires_grad]

    def run(self, backend, **options):
        return apply_experts(
            self.x, self.routing.replace(weights=self.weights), self.up_proj, self.down_proj,
            activation=self.activation, up_bias=self.up_bias, down_bias=self.down_bias,
            up_lora=self.up_lora, down_lora=self.down_lora, weigh_inputs=self.weigh_inputs, backend=backend, **options,
        )  # fmt: skip

    def loop(self):
        """One expert at a time, in float64 but for the rounding of the pre-activation, on which a kink depends."""
        x, y = (
            self.x.double(),
            torch.zeros_like(self.x, dtype=torch.float64) + 0 * sum(t[:0].sum() for t in self.leaves),
        )
        for expert in self.routing.indices[kept_of(self.routing)].unique().tolist():
            token, slot = ((self.routing.indices == expert) & kept_of(self.routing)).nonzero(as_tuple=True)
            weight = self.weights[token, slot, None].double()
            up_bias, down_bias = (0 if each is None else each[expert].double() for each in self[4:6])
            inner = F.linear(x[token], self.up_proj[expert].double()) + adapted(x[token], self.up_lora, expert)
            inner = inner + (inner.to(self.x.dtype).double() - inner).detach()
            inner = as_activation(self.activation)((weight * inner if self.weigh_inputs else inner) + up_bias)
            rows = F.linear(inner, self.down_proj[expert].double()) + adapted(inner, self.down_lora, expert) + down_bias
            y = y.index_add(0, token, rows if self.weigh_inputs else weight * rows)
        return y


def adapted(rows, lora, expert):
    return 0 if lora is None else F.linear(rows, lora.scale * lora.b[expert].double() @ lora.a[expert].double())


def make_layer(
    place, routing, hidden=72, intermediate=40, *, activation="swiglu", bias=False, weigh_inputs=False,
    transposed=False, dtype=torch.bfloat16, trained=range(6),
):  # fmt: skip
    """Operands on a grid, so that the pre-activation is exact in float32. Tokens with no kept slot hold NaN."""
    experts, width = routing.num_experts, intermediate * (1 + as_activation(activation).gated)

    def draw(*shape, seed, step):
        return (place.normal(*shape, dtype=dtype, seed=seed) * 4).round() * step

    x = draw(len(routing.indices), hidden, seed=1, step=1 / 4)
    x = x.masked_fill(~kept_of(routing).any(-1, keepdim=True), torch.nan)
    up, down = (
        draw(experts, width, hidden, seed=2, step=1 / 32),
        draw(experts, hidden, intermediate, seed=3, step=1 / 32),
    )
    up, down = (each.mT.contiguous().mT if transposed else each for each in (up, down))
    biases = [draw(experts, n, seed=4, step=1 / 8) if bias else None for n in (width, hidden)]
    tensors = [x, routing.weights.clone(), up, down, *biases]
    for index in trained:
        if tensors[index] is not None:
            tensors[index].requires_grad_()
    return Layer(*tensors, routing, activation, weigh_inputs)


def make_lora(place, shape, rank, dtype=torch.float32, like_peft=False):
    """It changes the projection by about half of its size. In PEFT's `b`, the experts lie innermost."""
    experts, outputs, inputs = shape
    a = (place.normal(experts, rank, inputs, seed=6) * 4).round() / 32
    b = (place.normal(experts, outputs, rank, seed=7) * 4).round() / 32
    b = b.permute(1, 2, 0).contiguous().permute(2, 0, 1) if like_peft else b
    return LowRank(a.to(dtype).requires_grad_(), b.to(dtype).requires_grad_(), 4 / rank**0.5)


def with_adapters(place, layer, up_rank, down_rank, **options):
    """A rank of 0 is for none."""
    ranks = {"up_lora": (layer.up_proj, up_rank), "down_lora": (layer.down_proj, down_rank)}
    adapters = {name: make_lora(place, weight.shape, rank, **options) for name, (weight, rank) in ranks.items() if rank}
    return layer._replace(**adapters)


def check_layer(place, layer, roundings=4, **options):
    """The result and every gradient against the loop. Returns the result."""
    y, expected = layer.run(place.backend, **options), layer.loop()
    assert_rows_close(y, expected, roundings)
    d_y = place.normal(*y.shape, dtype=y.dtype, seed=5)
    gradients = torch.autograd.grad(y, layer.leaves, d_y, retain_graph=True)
    for leaf, ours, theirs in zip(
        layer.leaves, gradients, torch.autograd.grad(expected, layer.leaves, d_y.double()), strict=True
    ):
        assert (ours.shape, ours.dtype) == (leaf.shape, leaf.dtype)
        # A routing weight's gradient is one sum that may cancel, and so is a column of an adapter's narrow rows. So
        # they are measured against the largest of all.
        may_cancel = any(leaf is each for each in (layer.weights, *layer.factors))
        shape = (1, ours.numel()) if may_cancel else (len(ours), ours.shape[1:].numel())
        assert_rows_close(ours.reshape(shape).to(y.dtype), theirs.reshape(shape), 2 * roundings)
    return y
