"""The kernels that gates and layers can need, worked out from their settings."""

import math
from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn

from moe_gate import cuda
from moe_gate.cuda.card import dtype_obstacle
from moe_gate.cuda.router import Call
from moe_gate.cuda.router.support import rule_obstacle
from moe_gate.interop.bypass import WEIGHT_LOADERS, may_bypass
from moe_gate.jit import Build
from moe_gate.nn.attention.base import ExpertAttention
from moe_gate.nn.attention.blocks import MixtureOfBlockAttention
from moe_gate.nn.gates.gate import Gate
from moe_gate.nn.gates.router import Router
from moe_gate.nn.gates.top_k import TopKGate
from moe_gate.nn.moe.experts import SwiGLUExperts
from moe_gate.nn.moe.invariant_linear import InvariantLinear
from moe_gate.nn.moe.layer import MoE
from moe_gate.nn.moe.quantizable import QuantizableExperts
from moe_gate.ops.checks import FLOATS
from moe_gate.ops.experts import plan
from moe_gate.projection import Layout, layout_of
from moe_gate.rule import Rule

_ANY_GPU = torch.device("cuda")


def gate_calls(model: nn.Module, autocast: torch.dtype | None) -> list[Call]:
    """The routing calls that the model's gates can make."""
    layers = {layer.gate: layer for layer in model.modules() if isinstance(layer, MoE | ExpertAttention)}
    calls, model_dtype = [], token_dtype(model)
    for gate in model.modules():
        if isinstance(gate, Gate) and gate.backend != "torch":
            rule = gate.rule if isinstance(gate, TopKGate) else Rule(gate.num_experts, 1)  # Only its logits are used.
            dtypes = token_dtype(layers[gate]) if gate in layers else model_dtype, gate.weight.dtype
            call = linear_call(rule, gate.hidden_size, *dtypes, autocast)._replace(
                bias=gate.bias is not None,
                selection_bias=getattr(gate, "selection_bias", None) is not None,
                batch_invariant=getattr(gate, "batch_invariant", False),
            )
            calls += [call, call._replace(histogram=gate.counts_margins)]
    return calls


def linear_call(rule: Rule, width: int, x: torch.dtype, weight: torch.dtype, autocast: torch.dtype | None) -> Call:
    """A call of `route` without biases, on tokens and a weight of these dtypes. Autocast leaves float64 alone."""
    x, weight = (autocast if autocast and each != torch.float64 else each for each in (x, weight))
    return Call(rule, x, weight, width, _ANY_GPU)


def select_call(rule: Rule, logits: torch.dtype) -> Call:
    """A call of `select` without a selection bias."""
    return Call(rule, logits, None, rule.experts, _ANY_GPU)


def token_dtype(model: nn.Module) -> torch.dtype:
    """That of most of its weights. Routers count only where there is nothing else: they are often kept in float32."""
    of_routers = {each for router in model.modules() if isinstance(router, Router) for each in router.parameters()}
    floats = [each for each in model.parameters() if each.dtype in FLOATS]
    sizes: Counter[torch.dtype] = Counter()
    for experts in model.modules():
        if isinstance(experts, QuantizableExperts) and experts.packings:
            sizes[experts.token_dtype] += sum(math.prod(experts.projection_shape(name)) for name in experts.packings)
    for parameter in [each for each in floats if each not in of_routers] or ([] if sizes else floats):
        sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.get_default_dtype())


def router_builds(calls: Iterable[Call], arch: str) -> list[Build]:
    served = [call for call in dict.fromkeys(calls) if not rule_obstacle(call)]
    return [build for call in served for build in cuda.router.builds(call, arch)]


def layer_builds(model: nn.Module, autocast: torch.dtype | None, arch: str) -> list[Build]:
    """What the model's `MoE` and attention layers need, their gates apart."""
    builds = []
    for layer in model.modules():
        if isinstance(layer, MoE) and not may_bypass(layer.experts, SwiGLUExperts, allow=WEIGHT_LOADERS):
            builds += cuda.permute.builds(arch) if kernel_dtype(layer, autocast) else []
        elif isinstance(layer, SwiGLUExperts) and (dtype := kernel_dtype(layer, autocast)):
            builds += plan.builds(arch, dtype, layer.layouts())
        elif isinstance(layer, InvariantLinear) and (dtype := kernel_dtype(layer, autocast)):
            builds += plan.builds(arch, dtype, [Layout(1, 8, layer.in_features)])
        elif isinstance(layer, ExpertAttention) and (dtype := kernel_dtype(layer, autocast)):
            builds += projection_builds(layer, dtype, arch) + attention_builds(dtype, layer.head_dim, arch)
        elif isinstance(layer, MixtureOfBlockAttention) and (dtype := kernel_dtype(layer, autocast)):
            builds += attention_builds(dtype, layer.head_dim, arch, layer.block_size)
            builds += block_router_builds(dtype, layer.head_dim, layer.top_k, layer.block_size, "mean", arch)
    return builds


def kernel_dtype(layer: nn.Module, autocast: torch.dtype | None) -> torch.dtype | None:
    """The dtype that the layer computes in, or None if it runs no kernel."""
    dtype = token_dtype(layer)
    return None if getattr(layer, "backend", None) == "torch" or dtype_obstacle(dtype) else autocast or dtype


def projection_builds(layer: nn.Module, dtype: torch.dtype, arch: str) -> list[Build]:
    """For `grouped_linear` on each of the layer's parameters that holds a matrix for every expert."""
    layouts = [layout_of(weight, None) for weight in layer.parameters() if weight.ndim == 3]
    return [build for layout in layouts for build in plan.builds(arch, dtype, [layout])]


def attention_builds(dtype: torch.dtype, head_dim: int, arch: str, block_size: int | None = None) -> list[Build]:
    """For `attend`, with blocks if there is a `block_size`, and for arranging and rotating heads."""
    heads = [] if head_dim % 2 else cuda.attention.heads.builds(arch)
    if block_size:
        return heads + cuda.attention.block_builds(dtype, head_dim, block_size, arch)
    return heads + cuda.attention.builds([dtype], head_dim, arch)


def block_router_builds(
    dtype: torch.dtype, head_dim: int, top_k: int, block_size: int, pool: str, arch: str
) -> list[Build]:
    route, config = cuda.attention.route, (dtype, head_dim, top_k, block_size)
    return [] if route.limit_obstacle(arch, *config) else [route.build(*config, pool)]
