"""Times a whole MoE layer: its forward pass, or a training step and the memory that it keeps."""

import dataclasses
import importlib.util
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table
from torch import Tensor, nn

from moe_gate.bench.sweep import OURS, Method
from moe_gate.bench.timing import graph_time, wall_time
from moe_gate.cuda import device_arch
from moe_gate.hf import quantize_experts
from moe_gate.low_rank import LowRank
from moe_gate.nn import MoE, TopKGate
from moe_gate.ops import apply_experts
from moe_gate.ops.experts import plan
from moe_gate.ops.experts.torch_linear import grouped_mm_takes, has_native_grouped_mm
from moe_gate.presets import Preset

_ADAPTED, _GRAPH = "with LoRA", " in a graph"
_TURNS = 5
_BATCHES = {1: 16, 1024: 4}  # In one graph, up to so many tokens. Beyond, there are two.


class LayerResult(NamedTuple):
    model: str
    tokens: int
    microseconds: dict[str, float]
    """Wall-clock time of each block, and the GPU time of ours in a graph."""
    kept_megabytes: dict[str, float]
    """What a forward pass leaves allocated for the backward pass, its result apart. Only in training on a GPU."""


def measure_layer(
    name: str,
    gate: Preset,
    intermediate: int,
    token_counts: Sequence[int],
    method: Method,
    format: str | None = None,
    rank: int | None = None,
) -> Iterator[LayerResult]:
    """With a `format` the experts are quantised, and transformers' block, which could not run them, is left out.

    With a `rank` the layer is frozen, and is compared with itself under adapters of that rank.
    """
    layer, in_graph = _make_layer(gate, intermediate, method), method.uses_graph and not method.train
    if format:
        quantize_experts(layer, format)
    fits_grouped_mm = not format and gate.hidden_size % 8 == intermediate % 8 == 0
    if in_graph and not _never_waits(layer, method):
        raise ValueError("these experts' GEMMs wait for the host, so a graph would time other code: use --host")
    blocks: dict[str, nn.Module] = {OURS: layer}
    if rank:
        blocks[_ADAPTED] = _Adapted(layer.requires_grad_(False), rank)
    graphed = dict(blocks) if in_graph else {}
    if not rank and fits_grouped_mm and importlib.util.find_spec("transformers"):
        blocks["transformers"] = _qwen3_block(layer, gate, intermediate)

    for tokens in token_counts:
        x = torch.randn(1, tokens, gate.hidden_size, device=method.device, dtype=method.dtype)
        clocks = {key + _GRAPH: partial(_time_in_graph, block, x) for key, block in graphed.items()}
        clocks |= {key: partial(_time_step if method.train else _time_forward, each, x) for key, each in blocks.items()}
        times = _in_turns(clocks, _TURNS if rank and x.is_cuda else 1)
        kept = {key: _kept_megabytes(block, x) for key, block in blocks.items() if method.train and x.is_cuda}
        yield LayerResult(name, tokens, times, kept)


def describe_layer_method(method: Method, format: str | None = None, rank: int | None = None) -> str:
    experts = f" through frozen {format or str(method.dtype).removeprefix('torch.')} experts" if format or rank else ""
    experts += f" and float32 adapters of rank {rank}" if rank else ""
    if method.train:
        return f"a training step{experts}, {dataclasses.replace(method, host=True).describe_clock()}"
    return f"forward{experts}, {method.describe_clock()}"


def make_layer_table(results: Sequence[LayerResult]) -> Table:
    """The results are of one model."""
    table = Table(box=box.SIMPLE_HEAD, title=results[0].model)
    times = [f"{key}{'' if key.endswith(_GRAPH) else ', eager'}, us" for key in results[0].microseconds]
    for heading in "tokens", *times, *(f"{key}, MB kept" for key in results[0].kept_megabytes):
        table.add_column(heading, justify="right")
    for result in results:
        figures = *result.microseconds.values(), *result.kept_megabytes.values()
        table.add_row(f"{result.tokens:,}", *(f"{figure:,.1f}" for figure in figures))
    return table


class _Adapted(nn.Module):
    """A layer with adapters on both projections. They have the dtype and the layout of PEFT's."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        self.layer = layer
        self.rank, self.a, self.b = rank, nn.ParameterList(), nn.ParameterList()
        for experts, outputs, inputs in self.layer.experts.projection_shapes().values():
            self.a.append(torch.randn(experts * rank, inputs) * inputs**-0.5)
            self.b.append(torch.randn(outputs, rank * experts) * 0.02)
        self.to(self.layer.gate.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        up_lora, down_lora = (
            LowRank(a.unflatten(0, (-1, self.rank)), b.unflatten(1, (self.rank, -1)).permute(2, 0, 1), 2.0)
            for a, b in zip(self.a, self.b, strict=True)
        )
        routing, experts = self.layer.gate(x), self.layer.experts
        return apply_experts(x, routing, experts.gate_up_proj, experts.down_proj, up_lora=up_lora, down_lora=down_lora)


def _in_turns(clocks: Mapping[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """A busy card lowers its clock, which would count against whichever of two close times is taken later."""
    taken = [{key: clock() for key, clock in clocks.items()} for _ in range(turns)]
    return {key: statistics.median(each[key] for each in taken) for key in clocks}


def _make_layer(gate: Preset, intermediate: int, method: Method) -> MoE:
    settings = dataclasses.asdict(gate.rule)
    settings |= {"num_experts": settings.pop("experts"), "bias": gate.bias, "selection_bias": gate.selection_bias}
    backend = "cutlass" if method.device.type == "cuda" else "torch"
    router = TopKGate(gate.hidden_size, **settings, backend=backend, device=method.device, dtype=method.dtype)
    layer = MoE(router, intermediate, backend="auto").train(method.train)
    for matrix in router.weight, *layer.experts.parameters():  # A GEMM's power, and so its clock, depends on its data.
        nn.init.normal_(matrix, std=matrix.shape[-1] ** -0.5)
    return layer


def _never_waits(layer: Any, method: Method) -> bool:
    layouts = layer.experts.layouts()
    if plan.plan(plan.Problem(device_arch(method.device), method.dtype, layouts)) is plan.FUSED:
        return True
    fits = all(grouped_mm_takes(each, method.dtype) for each in layouts)
    return fits and has_native_grouped_mm(method.dtype, method.device)


@torch.no_grad()
def _time_in_graph(block: nn.Module, x: Tensor) -> float:
    """Each call has tokens of its own, which go to other experts, so that it finds few of its weights in the L2."""
    count = next((count for most, count in _BATCHES.items() if x.shape[1] <= most), 2)
    return graph_time([partial(block, torch.randn_like(x)) for _ in range(count)], x.device)


@torch.no_grad()
def _time_forward(block: nn.Module, x: Tensor) -> float:
    return wall_time([partial(block, x)], x.device)


def _time_step(block: nn.Module, x: Tensor) -> float:
    x, d_y = x.detach().requires_grad_(), torch.randn_like(x)
    leaves = [x, *(each for each in block.parameters() if each.requires_grad)]
    return wall_time([lambda: torch.autograd.grad(block(x), leaves, d_y)], x.device)


def _kept_megabytes(block: nn.Module, x: Tensor) -> float:
    before = torch.cuda.memory_allocated(x.device)
    y = block(x.detach().requires_grad_())
    return (torch.cuda.memory_allocated(x.device) - before - y.nbytes) / 1e6


def _qwen3_block(layer: MoE, gate: Preset, intermediate: int) -> nn.Module:
    """transformers' block on `grouped_mm`, sharing the layer's parameters. Its rule is always Qwen3's."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe

    model: Any = modeling_qwen3_moe
    config = model.Qwen3MoeConfig(
        hidden_size=gate.hidden_size,
        num_experts=gate.rule.experts,
        num_experts_per_tok=gate.rule.top_k,
        moe_intermediate_size=intermediate,
        norm_topk_prob=True,
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block = model.Qwen3MoeSparseMoeBlock(config)
    if not hasattr(block.experts, "gate_up_proj"):
        raise ValueError("comparing with transformers needs its release 5 or newer")
    state = layer.state_dict()
    block.load_state_dict({name: state[name] for name in block.state_dict()}, assign=True)
    return block
