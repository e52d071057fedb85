"""Times each router on one gate, over a range of token counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moe_gate.bench.routers import Inputs, Router, our_router, stock_router
from moe_gate.bench.timing import BehindNorm, Call, graph_time, wall_time
from moe_gate.cuda import device_arch
from moe_gate.presets import Preset

OURS = "moe_gate"

_INPUT_BYTES = 2 * 2**30
_MOST_INPUTS = 64


@dataclass(frozen=True)
class Method:
    """What is timed, and how."""

    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    train: bool = False
    batch_invariant: bool = False
    host: bool = False
    compile: bool = False
    weight_dtype: torch.dtype | None = None
    """By default that of the tokens."""
    back_to_back: bool = False

    @property
    def uses_graph(self) -> bool:
        return self.device.type == "cuda" and not self.host

    @property
    def behind_norm(self) -> bool:
        return self.uses_graph and not (self.train or self.back_to_back)

    def describe(self) -> str:
        work = "forward and backward with both losses" if self.train else "forward"
        if self.behind_norm:
            work += " behind an RMSNorm"
        if self.weight_dtype not in (None, self.dtype):
            work += f", {str(self.weight_dtype).removeprefix('torch.')} weight"
        if self.batch_invariant:
            work += ", batch invariant"
        return f"{work}, {self.describe_clock()}"

    def describe_clock(self) -> str:
        if self.device.type == "cuda":
            clock = "CUDA graph replay with a cold L2" if self.uses_graph else "wall clock without a graph"
            place = f"{clock} on {torch.cuda.get_device_name(self.device)}, built for {device_arch(self.device)}"
        else:
            place = "wall clock on the CPU, where moe_gate is plain PyTorch and runs no kernel"
        return f"{str(self.dtype).removeprefix('torch.')}; {place}"


def sweep(gate: Preset, token_counts: Sequence[int], method: Method) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields each token count with every router's time in microseconds."""
    # "cutlass" and not "auto", so that a fallback is never reported as the kernels' time.
    backend = "cutlass" if method.device.type == "cuda" else "torch"
    routers = {
        OURS: our_router(gate.rule, train=method.train, batch_invariant=method.batch_invariant, backend=backend),
        "eager": stock_router(gate.rule, train=method.train),
    }
    for tokens in token_counts:
        if method.compile:
            torch.compiler.reset()  # Past a few shapes, Dynamo would give up and run eagerly.
            routers["torch.compile"] = torch.compile(routers["eager"], fullgraph=True, dynamic=False)
        yield tokens, _race(routers, gate, tokens, method)


def _race(routers: dict[str, Router], gate: Preset, tokens: int, method: Method) -> dict[str, float]:
    input_bytes = (tokens + gate.rule.experts) * gate.hidden_size * method.dtype.itemsize
    copies = max(2, min(_MOST_INPUTS, _INPUT_BYTES // input_bytes)) if method.uses_graph else 2
    inputs = [random_inputs(gate, tokens, method) for _ in range(copies)]
    if method.behind_norm:
        norm = BehindNorm([each.x for each in inputs])
        return {name: norm.time([partial(_on, router, each) for each in inputs]) for name, router in routers.items()}
    # The gradients of the weights, the balance loss and the z-loss.
    upstream = [torch.randn(shape, device=method.device) for shape in ((tokens, gate.rule.top_k), (), ())]

    def call(router: Router, each: Inputs) -> Call:
        return partial(_training_step, router, each, upstream) if method.train else partial(router, each)

    clock = graph_time if method.uses_graph else wall_time
    return {name: clock([call(router, each) for each in inputs], method.device) for name, router in routers.items()}


def _on(router: Router, inputs: Inputs, x: Tensor) -> tuple[Tensor, ...]:
    return router(inputs._replace(x=x))


def random_inputs(gate: Preset, tokens: int, method: Method) -> Inputs:
    def normal(*shape: int, std: float, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, device=method.device, dtype=dtype or method.dtype).normal_(std=std)
        return values.requires_grad_(method.train)

    experts = gate.rule.experts
    return Inputs(
        x=normal(tokens, gate.hidden_size, std=1.0),
        weight=normal(experts, gate.hidden_size, std=gate.hidden_size**-0.5, dtype=method.weight_dtype),
        bias=normal(experts, std=0.1, dtype=method.weight_dtype) if gate.bias else None,
        selection_bias=0.01 * torch.randn(experts, device=method.device) if gate.selection_bias else None,
    )


def _training_step(router: Router, inputs: Inputs, upstream: Sequence[Tensor]) -> tuple[Tensor, ...]:
    _indices, *outputs = router(inputs)
    leaves = [leaf for leaf in (inputs.x, inputs.weight, inputs.bias) if leaf is not None]
    return torch.autograd.grad(outputs, leaves, upstream)
