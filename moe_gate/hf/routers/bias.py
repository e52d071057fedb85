"""The selection bias of a patched router, wherever its family stores it: its dtype, and how it can be balanced."""

from torch import nn

from moe_gate.hf.routers.families import RECIPES
from moe_gate.hf.routers.patched import RecipeRouter
from moe_gate.hf.swap import Patched, stock_class, swap
from moe_gate.interop.stand_in import unpartitioned
from moe_gate.interop.wrappers import block_name
from moe_gate.nn.gates.float32_bias import Float32Bias, attribute_at, is_whole
from moe_gate.reference.router.quantile import check_quantile_rule
from moe_gate.rule import Rule

_WAS_PARAMETER = "_moe_gate_was_parameter"


class BiasHolder(Patched, Float32Bias):
    """A block that holds its router's selection bias. It computes what the original does."""

    bias_name: str

    def _float32_bias_name(self) -> str | None:
        return self.bias_name


def keep_in_float32(router: RecipeRouter, block: nn.Module) -> None:
    """Makes the bias a float32 buffer that casts leave alone. Some families load it in 16 bits."""
    bias = router.stored_selection_bias(block)
    if bias is None or not is_whole(bias):
        return
    if bias.itemsize < 4:
        bias.data = bias.data.float()
    name, owner = router.recipe.stored_bias, block if router.recipe.argument == "selection_bias" else router
    make_buffer(owner, name)
    if owner is not router:
        swap(block, BiasHolder, bias_name=name)


def check_quantile_routers(modules: dict[str, nn.Module]) -> None:
    """Raises unless some of a model's routers have a selection bias, and all of those can balance by quantiles."""
    has_bias = False
    for name, router in modules.items():
        if (recipe := RECIPES.get(stock_class(router).__name__)) is None:
            continue
        owner = modules[block_name(name) or ""] if recipe.argument == "selection_bias" else router
        if (bias := attribute_at(owner, recipe.stored_bias)) is None:
            continue
        if recipe.choose is not None:
            raise ValueError(
                f'balancing="quantile" needs a bias on the scores, and {name!r} adds its bias to the logits'
            )
        check_quantile_rule(Rule(unpartitioned(bias).numel(), *recipe.rule(router)))
        has_bias = True
    if not has_bias:
        raise ValueError(
            'balancing="quantile" moves the selection bias, and no router of this model has one: '
            "balance it with patch(model, balance_coeff=...)"
        )


def make_buffer(model: nn.Module, path: str) -> None:
    """Some families store the bias as a frozen parameter. DeepSpeed and FSDP would round and shard that."""
    parent, _, name = path.rpartition(".")
    module, bias = model.get_submodule(parent), attribute_at(model, path)
    is_offloaded = bias.is_meta and "_hf_hook" in vars(module)  # accelerate would not bring a buffer back.
    if isinstance(bias, nn.Parameter) and is_whole(bias) and not is_offloaded:
        delattr(module, name)
        module.register_buffer(name, bias.data)
        vars(module)[_WAS_PARAMETER] = name


def restore_parameter(module: nn.Module) -> None:
    """Undoes `make_buffer` for a bias that this module holds."""
    if (name := vars(module).pop(_WAS_PARAMETER, None)) is not None:
        setattr(module, name, nn.Parameter(getattr(module, name), requires_grad=False))
