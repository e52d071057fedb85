"""The router's kernels: each forward schedule, `select`, the statistics and the backward kernel."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gate import cuda, ops
from moe_gate.check.case import FLOAT32, Case, Gap, NotUsedError, Target, close, equal, leaves
from moe_gate.check.inputs import Inputs, cap_error, draw
from moe_gate.cuda import card
from moe_gate.cuda.router import Call, forward_for, invariant, source, support, tiled
from moe_gate.ops.router.verbs import histogram_of
from moe_gate.options import RouterOptions
from moe_gate.presets import Preset
from moe_gate.routing import Routing
from moe_gate.rule import Rule


def cases(name: str, gate: Preset, dtype: torch.dtype, arch: str, weight_dtype: torch.dtype | None) -> Iterator[Case]:
    rule, call = gate.rule, Call.of_preset(gate, dtype, torch.device("cuda"), weight_dtype)
    if reason := support.rule_obstacle(call):
        yield Case("router", name, reason)
        return
    kinds, wide = source.builds_by_kind(call, arch), call.weight_dtype == torch.float32
    of_select = tuple(source.builds(call._replace(weight_dtype=None), arch))
    of_route = (*kinds.values(), *of_select)
    many = min(40_000, 2**23 // rule.experts) + 37  # more tiles than any card has SMs

    counts = {"decode": 37, "split": 1031, "persistent": many, "select": many}
    if tiled.may_serve(call.problem(1)):
        counts["tiled"] = 1031
    for kind, tokens in counts.items():
        kernel = "cuBLAS + select" if kind == "select" else kind
        if kind != "select" and kind not in kinds and not (kind == "persistent" and "blackwell" in kinds):
            yield Case(kernel, name, _why_not(kind, rule, dtype, arch))
            continue
        for label, extras in ("ties", False), ("mask, logits, losses", True):
            count = 131 if kind == "decode" and extras else tokens  # A wide gate's tiles then come by TMA.
            compare = partial(compare_route, gate=gate, kind=kind, tokens=count, extras=extras, wide=wide)
            yield Case(kernel, f"{name}: {label}", compare, of_route)
    if gate.selection_bias and not rule.grouped and rule.top_k < rule.experts:
        counting = call._replace(histogram=True)
        of_histogram = (*source.builds(counting, arch), source.select(counting, arch))
        for kind, tokens in counts.items():
            if kind in kinds or kind == "select":
                compare = partial(compare_histogram, gate=gate, kind=kind, tokens=tokens, wide=wide)
                yield Case("quantile histogram", f"{name}: {kind}", compare, of_histogram)
    if dtype in card.HALVES:
        of_invariant = (*of_route, invariant.KERNEL.build(arch))
        yield Case("invariant GEMM", name, partial(compare_invariant, gate=gate, wide=wide), of_invariant)
    yield Case("select", f"{name}: ties", partial(compare_select, gate=gate, tokens=199, extras=False), of_select)
    yield Case("statistics", f"{name}: mask", partial(compare_select, gate=gate, tokens=many, extras=True), of_select)
    for label, losses in ("weights", False), ("weights, losses", True):
        yield Case("backward", f"{name}: {label}", partial(compare_backward, gate=gate, losses=losses), of_select)
    yield Case("backward", f"{name}: through the GEMM", partial(compare_route_backward, gate=gate, wide=wide), of_route)


def _why_not(kind: str, rule: Rule, dtype: torch.dtype, arch: str) -> str:
    if kind == "persistent" and arch in card.OPT_INS:
        return f"it is an opt-in: MOE_GATE_ARCH={card.OPT_INS[arch]}"
    if arch != card.HOPPER and not (kind == "persistent" and arch in card.BLACKWELL):
        return f"{arch} has no such kernel"
    return f"it does not take this rule, of {rule.experts} experts in {dtype}"


def compare_route(
    target: Target, gate: Preset, kind: str, tokens: int, extras: bool, wide: bool = False
) -> Iterator[Gap]:
    inputs = draw(target, gate, tokens, integers=not extras, masked=extras, wide=wide)
    options: dict[str, Any] = inputs.options | {"stats": extras, "return_logits": extras}
    with cuda.force_schedule(kind):
        # The second call meets what the first left in the kernel's workspace.
        route = partial(ops.route, inputs.x, inputs.weight, bias=inputs.bias, backend=target.backend, **options)
        ours = route(), route()
        _require_kind(kind, target, inputs, gate, logits=extras, stats=extras)
    expected = ops.select(inputs.logits, backend="torch", **options)
    for routing in ours:
        yield from _gaps(routing, expected, gate.rule)


def compare_histogram(target: Target, gate: Preset, kind: str, tokens: int, wide: bool) -> Iterator[Gap]:
    """A margin at the edge of a bin may be counted on either side of it."""
    inputs = draw(target, gate, tokens, masked=True, wide=wide)
    rest = gate.rule, inputs.options["selection_bias"], inputs.options["mask"]
    with cuda.force_schedule(kind):
        ours = histogram_of(inputs.x, inputs.weight, inputs.bias, *rest, options=RouterOptions(backend=target.backend))
        _require_kind(kind, target, inputs, gate, histogram=True)
    expected = histogram_of(inputs.logits, None, None, *rest, options=RouterOptions(backend="torch"))
    assert ours is not None and expected is not None
    below, bounds = ours.cumsum(1), expected.cumsum(1)
    yield equal("tokens", below[:, -1:], bounds[:, -1:])
    yield equal("bins", below[:, 1:-1], below[:, 1:-1].clamp(bounds[:, :-2], bounds[:, 2:]))


def compare_invariant(target: Target, gate: Preset, wide: bool) -> Iterator[Gap]:
    """The GEMM that `batch_invariant` takes where no kernel is fused."""
    inputs = draw(target, gate, 199, masked=True, wide=wide)
    options: dict[str, Any] = inputs.options | {"stats": True, "return_logits": True, "batch_invariant": True}
    with cuda.force_schedule("select"):
        ours = ops.route(inputs.x, inputs.weight, bias=inputs.bias, backend=target.backend, **options)
    return _gaps(ours, ops.select(inputs.logits, backend="torch", **options), gate.rule)


def compare_select(target: Target, gate: Preset, tokens: int, extras: bool) -> Iterator[Gap]:
    inputs = draw(target, gate, tokens, integers=not extras, masked=extras)
    options: dict[str, Any] = inputs.options | {"stats": extras, "return_logits": extras}
    ours = ops.select(inputs.logits.float(), backend=target.backend, **options)
    return _gaps(ours, ops.select(inputs.logits, backend="torch", **options), gate.rule)


def compare_backward(target: Target, gate: Preset, losses: bool) -> Iterator[Gap]:
    inputs = draw(target, gate, 1031, masked=True)
    (z,), (wide,) = leaves(inputs.logits.float())
    options: dict[str, Any] = inputs.options | {"stats": losses}
    d_weights = target.normal(len(z), gate.rule.top_k)
    ours = _gradient(ops.select(z, backend=target.backend, **options), d_weights, z)
    expected = _gradient(ops.select(wide, backend="torch", **options), d_weights, wide)
    yield close("the logits' gradient", ours, expected, _allowed(gate.rule), _gradient_floor(gate.rule))


def compare_route_backward(target: Target, gate: Preset, wide: bool = False) -> Iterator[Gap]:
    """Here the forward kernel saves the logits, and the backward kernel writes the operands' dtype."""
    inputs = draw(target, gate, 1031, masked=True, wide=wide)
    x, z, d_weights = inputs.x.requires_grad_(), inputs.logits.requires_grad_(), target.normal(1031, gate.rule.top_k)
    options = inputs.options
    ours = _gradient(ops.route(x, inputs.weight, bias=inputs.bias, backend=target.backend, **options), d_weights, x)
    expected = _gradient(ops.select(z, backend="torch", **options), d_weights, z) @ inputs.weight.double()
    allowed = max(target.roundings(2), _allowed(gate.rule))
    yield close("x's gradient", ours, expected, allowed, _gradient_floor(gate.rule) * inputs.weight.abs().max().item())


def _gradient(routing: Routing, d_weights: Tensor, leaf: Tensor) -> Tensor:
    loss = (routing.weights * d_weights).sum()
    if routing.counts is not None:  # Both are means. Scaled up, they weigh on a token as its weights do.
        loss = loss + len(leaf) * (10 * routing.balance_loss() + 0.1 * routing.z_loss())
    return torch.autograd.grad(loss, leaf)[0]


def _gaps(ours: Routing, expected: Routing, rule: Rule) -> Iterator[Gap]:
    yield equal("ids", ours.indices, expected.indices)
    yield close("weights", ours.weights, expected.weights, _allowed(rule))
    if expected.counts is not None:
        yield equal("counts", ours.counts, expected.counts)  # type: ignore[arg-type]
        for what, field in ("logits", "logits"), ("shares", "shares"), ("balance loss", "balance"), ("z-loss", "z"):
            floor = 1.0 if field == "logits" else 1e-30
            yield close(what, getattr(ours, field), getattr(expected, field), _allowed(rule), floor)


def _allowed(rule: Rule) -> float:
    return FLOAT32 + 4 * cap_error(rule)


def _gradient_floor(rule: Rule) -> float:
    """Where one expert takes all the weight, the gradient is a difference of terms as large as `scale`."""
    return 0.1 * abs(rule.scale) + 1e-30


def _require_kind(kind: str, target: Target, inputs: Inputs, gate: Preset, **fields: Any) -> None:
    """A forced schedule is only a preference, so a row asks the launcher before it credits a kernel."""
    if target.backend == "cutlass":
        call = Call.of_preset(gate, inputs.x.dtype, inputs.x.device, inputs.weight.dtype)._replace(**fields)
        (launch,) = forward_for(call).launches.values()
        if launch.option.kind != kind:
            raise NotUsedError(f"this shape takes the {launch.option.kind} kernel")
