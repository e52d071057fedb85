"""The kernels that a model of transformers can need once it is patched."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from moe_gate import cuda
from moe_gate.cuda.card import dtype_obstacle
from moe_gate.cuda.router import Call
from moe_gate.hf.experts.call import fp8_weights, is_fp8_experts
from moe_gate.hf.experts.implementation import names_us
from moe_gate.hf.experts.stacked import PatchedExperts
from moe_gate.hf.models.jetmoe import PatchedAttention, PatchedMoA, PatchedMoE
from moe_gate.hf.models.llama4 import PatchedLlama4Experts
from moe_gate.hf.models.minimax import PatchedSparseAttention
from moe_gate.hf.patching import check_router, is_router
from moe_gate.hf.routers.families import RECIPES
from moe_gate.hf.routers.patched import PatchedDbrx, RecipeRouter, must_be_called, router_mixin
from moe_gate.hf.swap import Patched, Unsupported, stock_class
from moe_gate.interop.stand_in import stand_in, unpartitioned
from moe_gate.jit import Build
from moe_gate.nn.moe.quantizable import QuantizableExperts
from moe_gate.ops.experts import plan
from moe_gate.prebuilding.layers import (
    attention_builds,
    block_router_builds,
    kernel_dtype,
    linear_call,
    projection_builds,
    select_call,
    token_dtype,
)
from moe_gate.projection import as_projection
from moe_gate.rule import Rule


def router_calls(model: nn.Module, autocast: torch.dtype | None) -> list[Call]:
    """The routing calls that the patched routers can make, or those that `patch(model)` would patch if none is."""
    dtypes = dict.fromkeys([dtype := token_dtype(model), autocast or dtype])  # Under autocast, tokens come in either.
    routers = list(_routers(model))
    calls = []
    for router, rounds in routers:
        own = [call for each in dtypes for call in _calls(router, rounds, each, autocast)]
        by_quantile = getattr(router, "counts_margins", False)
        calls += own + [call._replace(histogram=True) for call in own if by_quantile and call.selection_bias]
    return calls


def module_builds(model: nn.Module, autocast: torch.dtype | None, arch: str) -> list[Build]:
    """What the modules that `patch(model, experts=True)` swaps need, and experts whose implementation is ours."""
    builds, model_dtype = [], token_dtype(model)
    for layer in model.modules():
        if isinstance(layer, QuantizableExperts) or is_fp8_experts(layer):
            builds += _quantized_builds(layer, model_dtype, autocast, arch)
            continue
        kinds = (
            PatchedExperts | PatchedLlama4Experts | PatchedMoE | PatchedMoA | PatchedAttention | PatchedSparseAttention
        )
        if not (isinstance(layer, kinds) or names_us(layer)) or not (dtype := kernel_dtype(layer, autocast)):
            continue
        if isinstance(layer, PatchedAttention):
            builds += attention_builds(dtype, layer.head_dim, arch)
        elif isinstance(layer, PatchedSparseAttention):
            indexer, size = layer.indexer, layer.indexer.block_size
            builds += cuda.attention.block_builds(dtype, layer.head_dim, size, arch)
            builds += block_router_builds(dtype, indexer.head_dim, indexer.topk_blocks, size, "max", arch)
        elif isinstance(layer, PatchedMoA):
            builds += projection_builds(layer, dtype, arch) + cuda.attention.heads.builds(arch)
        else:
            builds += projection_builds(layer, dtype, arch)
    return builds


def _quantized_builds(experts: Any, dtype: torch.dtype, autocast: torch.dtype | None, arch: str) -> list[Build]:
    """`dtype` is the model's."""
    if not (isinstance(experts, Patched) or names_us(experts)) or getattr(experts, "backend", None) == "torch":
        return []
    if is_fp8_experts(experts):
        layouts = [as_projection(each).layout for each in fp8_weights(experts)]
    else:
        layouts = [experts.layout(name, experts.projection_shape(name)) for name in experts.projection_names()]
    return [] if dtype_obstacle(dtype) else plan.builds(arch, autocast or dtype, layouts)


def _routers(model: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """Each router that runs kernels, and whether it rounds its logits."""
    modules = dict(model.named_modules())
    is_patched = any(isinstance(each, Patched) for each in modules.values())
    for name, router in modules.items():
        if isinstance(router, RecipeRouter) and router.backend != "torch":
            yield router, router.round_logits
        elif not is_patched and is_router(router):
            try:
                check_router(router, modules[name.rpartition(".")[0]])
            except Unsupported:
                continue
            yield router, True


def _calls(router: Any, round_logits: bool, dtype: torch.dtype, autocast: torch.dtype | None) -> Iterator[Call]:
    """Those that a router's recipe makes for tokens of `dtype`."""
    recipe = RECIPES[stock_class(router).__name__]
    if router_mixin(stock_class(router)) is PatchedDbrx:
        yield select_call(Rule(router.router.layer.out_features, *recipe.rule(router)), dtype)
        return
    if recipe.product == "float32_always":
        autocast = None
    shapes, x = _on_meta(router), torch.empty(0, dtype=dtype, device="meta")
    given = x if recipe.argument == "selection_bias" else None  # It stands for the bias that the block passes in.
    biased = (given if recipe.selection_bias is None else recipe.selection_bias(shapes, x, given)) is not None

    linear = None if recipe.linear is None else getattr(router, recipe.linear)
    if linear is not None and must_be_called(linear):
        rule = Rule(linear.out_features, *recipe.rule(router))
        yield select_call(rule, autocast or dtype)._replace(selection_bias=biased)
        return
    weight = recipe.weight(shapes) if linear is None else unpartitioned(linear.weight)
    (experts, width), invariant = weight.shape, getattr(router, "batch_invariant", False)
    if recipe.choose is not None and recipe.argument != "token_ids":  # It chooses by the logits plus a bias.
        rule = Rule(experts, router.top_k)
        if not autocast:
            yield linear_call(rule, width, dtype, weight.dtype, None)._replace(bias=True, batch_invariant=invariant)
        elif invariant:
            rounding = Rule(experts, router.top_k, round_logits=True)
            yield linear_call(rounding, width, dtype, weight.dtype, autocast)._replace(batch_invariant=True)
            yield select_call(rule, torch.float32)
        else:
            yield select_call(rule, torch.promote_types(autocast, router.e_score_correction_bias.dtype))
    if recipe.prepare is not None:
        dtype = recipe.prepare(shapes, x.new_empty(1, width)).dtype
    product = recipe.product_dtype(weight.dtype, autocast)
    is_narrow = product.itemsize < 4
    rule = Rule(experts, *recipe.rule(router), is_narrow and round_logits)
    call = linear_call(rule, width, product if is_narrow else dtype, weight.dtype, autocast)
    has_bias = recipe.bias if linear is None else linear.bias is not None
    yield call._replace(bias=has_bias, selection_bias=biased, batch_invariant=invariant)


def _on_meta(module: nn.Module) -> Any:
    """A copy without hooks, whose tensors have their whole shapes and no values. A recipe's functions can read it."""
    return stand_in(module, lambda like: torch.empty(like.shape, dtype=like.dtype, device="meta"), _on_meta)
