"""Times an MoE layer and its parts against their floors: a plain copy, and the two grouped GEMMs."""

import dataclasses
import importlib.util
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table
from torch import Tensor, nn

from moe_gate.bench.sweep import Method
from moe_gate.bench.timing import Call, copy_time, graph_time, wall_time
from moe_gate.cuda import experts, permute
from moe_gate.nn import MoE, TopKGate
from moe_gate.ops import combine, dispatch
from moe_gate.ops.experts.grouped import grouped_linear, grouped_mm_serves
from moe_gate.presets import Preset

_CALLS = 4  # in one graph, so that the cost of starting it is shared
_SORTS = 32


class LayerResult(NamedTuple):
    model: str
    tokens: int
    microseconds: dict[str, float]
    """By part."""
    share_of_copy: dict[str, float]
    """The bytes that a part must move per second, over a copy's."""
    blocks: dict[str, dict[str, float]]
    """For our layer and transformers': wall-clock microseconds, and on a GPU a training step's peak megabytes."""

    @property
    def over_gemms(self) -> float:
        return self.microseconds["layer"] / self.microseconds["two grouped GEMMs"]


def measure_layer(
    name: str, gate: Preset, intermediate: int, token_counts: Sequence[int], method: Method
) -> Iterator[LayerResult]:
    settings = dataclasses.asdict(gate.rule)
    settings |= {"num_experts": settings.pop("experts"), "bias": gate.bias, "selection_bias": gate.selection_bias}
    backend = "cutlass" if method.device.type == "cuda" else "torch"
    router = TopKGate(gate.hidden_size, **settings, backend=backend, device=method.device, dtype=method.dtype)
    layer = MoE(router, intermediate).eval()
    blocks: dict[str, nn.Module] = {"moe_gate": layer}
    if importlib.util.find_spec("transformers"):
        blocks["transformers"] = _qwen3_block(layer, gate, intermediate)
    for tokens in token_counts:
        x = torch.randn(1, tokens, gate.hidden_size, device=method.device, dtype=method.dtype)
        parts = _time_parts(layer, x, method)
        yield LayerResult(name, tokens, *parts, {key: _time_block(block, x) for key, block in blocks.items()})


def make_layer_table(result: LayerResult) -> Table:
    table = Table("part", box=box.SIMPLE_HEAD, title=f"{result.model}, {result.tokens:,} tokens")
    table.add_column("microseconds", justify="right")
    table.add_column("")
    notes = {part: f"{share:.0%} of copy bandwidth" for part, share in result.share_of_copy.items()}
    notes["layer"] = f"{result.over_gemms:.2f}x its two GEMMs"
    for part, time in result.microseconds.items():
        table.add_row(part, f"{time:,.1f}", notes.get(part, ""))
    table.add_section()
    for name, block in result.blocks.items():
        peak = f"peak of {block['peak_megabytes']:,.0f} MB" if "peak_megabytes" in block else ""
        table.add_row(f"{name}, eager forward", f"{block['forward']:,.1f}")
        table.add_row(f"{name}, eager with backward", f"{block['training']:,.1f}", peak)
    return table


def write_layer_json(results: Sequence[LayerResult], method: str, path: Path) -> None:
    rows = [result._asdict() | {"over_gemms": result.over_gemms} for result in results]
    path.write_text(json.dumps({"method": method, "torch": torch.__version__, "results": rows}, indent=2) + "\n")


@torch.no_grad()
def _time_parts(layer: MoE, x: Tensor, method: Method) -> tuple[dict[str, float], dict[str, float]]:
    def clock(call: Call, calls: int = _CALLS) -> float:
        return graph_time([call] * calls, x.device) if method.uses_graph else wall_time([call], x.device)

    gate_up_proj, down_proj = layer.experts.parameters()
    routing = layer.gate(x)
    rows, plan = dispatch(x, routing, backend=layer.backend)
    if method.uses_graph and not (x.dtype == torch.bfloat16 and grouped_mm_serves(rows, down_proj)):
        raise ValueError(
            "these experts' GEMMs wait for the host, so no CUDA graph can hold them: time them with --host"
        )
    gate_up = grouped_linear(rows, gate_up_proj, plan.offsets)
    hidden = torch.randn_like(gate_up[:, ::2]).contiguous()

    # Each part, and the bytes that it must read and write.
    moves: dict[str, tuple[Call, int]] = {
        "dispatch, with its sort": (partial(dispatch, x, routing, backend=layer.backend), x.nbytes + rows.nbytes),
        "combine": (partial(combine, rows, plan, backend=layer.backend), x.nbytes + rows.nbytes),
    }
    times = {"copy of the rows": copy_time(rows)}
    if x.is_cuda:
        times["sort"] = clock(partial(permute.dispatch.sort, routing.indices, None, routing.num_experts), _SORTS)
        backward = partial(permute.combine.backward, x, rows, plan.weights, plan.positions, plan.offsets)
        moves["combine, backward"] = backward, x.nbytes + 2 * rows.nbytes
        moves["activation"] = partial(experts.swiglu.swiglu, gate_up, plan.offsets), 3 * hidden.nbytes
        moves["activation, backward"] = partial(experts.swiglu.swiglu, gate_up, plan.offsets, hidden), 5 * hidden.nbytes
    times |= {part: clock(call) for part, (call, _) in moves.items()}
    times["two grouped GEMMs"] = clock(
        lambda: (grouped_linear(rows, gate_up_proj, plan.offsets), grouped_linear(hidden, down_proj, plan.offsets))
    )
    times["layer"] = clock(partial(layer, x))

    rates = {part: size / times[part] for part, (_, size) in moves.items()}
    copy_rate = 2 * rows.nbytes / times["copy of the rows"]
    return times, {part: rate / copy_rate for part, rate in rates.items()}


def _time_block(block: nn.Module, x: Tensor) -> dict[str, float]:
    x, d_y = x.detach().requires_grad_(), torch.randn_like(x)

    def step() -> object:
        return torch.autograd.grad(block(x), [x, *block.parameters()], d_y)

    with torch.no_grad():
        result = {"forward": wall_time([partial(block, x)], x.device)}
    result["training"] = wall_time([step], x.device)
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats(x.device)
        before = torch.cuda.memory_allocated(x.device)
        step()
        result["peak_megabytes"] = (torch.cuda.max_memory_allocated(x.device) - before) / 1e6
    return result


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
