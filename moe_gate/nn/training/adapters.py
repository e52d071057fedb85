"""Gives each PEFT adapter its own selection bias.

PEFT counts the bias as part of the base model, so it would neither save it nor switch it with the adapter. Here the
model's own tensors always hold the bias of the active adapter. The others are put aside, and the methods that switch,
load and save adapters are wrapped to follow. A saved bias is in the adapter's file, from which PEFT loads it unaided.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_gate.interop.after_import import after_import
from moe_gate.interop.methods import wrap_method
from moe_gate.interop.wrappers import in_use, plain_name, saved_tensors
from moe_gate.nn.gates.float32_bias import is_whole

_KEY = "_moe_gate_biases"
# What a `TopKGate` and the families of transformers call their selection bias.
BIAS_NAMES = ("selection_bias", "e_score_correction_bias", "expert_bias")
# The methods of PEFT's and transformers' models after which another adapter, or none, may be active.
_SWITCHES = (
    "set_adapter",
    "add_adapter",
    "delete_adapter",
    "unload",
    "enable_adapters",
    "disable_adapters",
    "enable_adapter_layers",
    "disable_adapter_layers",
)


class AdapterBiases:
    """The selection biases of one model's adapters. The base model is the adapter None."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.names: set[str] = set()  # Of the tensors, without what wrappers add.
        self.active = _active_adapter(model)
        self.aside: dict[str | None, dict[str, Tensor]] = {}
        self.is_loading = False

    def tensors(self) -> dict[str, Tensor]:
        """The model's own tensors, by their full names."""
        named = saved_tensors(self.model).items()
        return {name: each for name, each in named if "modules_to_save" not in name and plain_name(name) in self.names}

    def keep_base(self) -> None:
        """Must be called before the biases first change."""
        base = self.aside.setdefault(None, {})
        if len(base) < len(self.names):
            self.aside[None] = _copies(self.tensors()) | base

    def values_of(self, adapter: str | None) -> dict[str, Tensor]:
        """By plain name. An adapter that has not trained or loaded a bias has the base model's."""
        self.keep_base()
        return _copies(self.tensors()) if adapter == self.active else self.aside[None] | self.aside.get(adapter, {})

    def follow(self) -> None:
        """Gives the model the biases of the adapter that is active now."""
        if not self.is_loading:
            self._switch_to(_active_adapter(self.model))
            known = {None, *getattr(self.model, "peft_config", ())}
            self.aside = {adapter: values for adapter, values in self.aside.items() if adapter in known}

    @contextmanager
    def loading(self, adapter: str) -> Iterator[None]:
        """PEFT writes a file's biases into the model's tensors, so they belong to that adapter in the meantime."""
        self._switch_to(adapter)
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False
            self.follow()

    def _switch_to(self, adapter: str | None) -> None:
        if adapter != self.active:
            values = self.values_of(adapter)
            self.aside[self.active], self.active = _copies(self.tensors()), adapter
            for name, tensor in self.tensors().items():
                tensor.data.copy_(values[plain_name(name)])


def tie_to_adapters(model: nn.Module, *, must: bool = False) -> AdapterBiases | None:
    """From now on, the biases are the active adapter's. None if there is none, or `modules_to_save` covers them.

    The model inside a `PeftModel` has no way to its methods. That is an error if `must` is true.
    """
    adapted: list[Any] = [module for module in model.modules() if getattr(module, "peft_config", None)]
    if not adapted:
        return None
    # A wrapper such as DDP passes attributes on, so the class has to be asked.
    owners = [m for m in adapted if hasattr(type(m), "disable_adapter") or vars(m).get("_hf_peft_config_loaded")]
    if not (names := list(_find_biases((owners or adapted)[0]))):
        return None
    if not owners and must:
        raise ValueError(
            f"this model has a PEFT adapter, which would be saved without the selection bias {names[0]!r}: "
            "pass the model that get_peft_model returned, or name the bias's module in modules_to_save"
        )
    return _biases_of(owners[0], names) if owners else None


def save_with_biases(model: Any, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    """`model.save_pretrained`, after which each adapter that it wrote gets its biases."""
    biases, save = _biases_of(model, names), type(model).save_pretrained
    result = save(model, *args, **kwargs)
    given = inspect.signature(save).bind(model, *args, **kwargs).arguments
    if not given.get("is_main_process", True) or not getattr(model, "peft_config", None):
        return result
    folder = Path(given["save_directory"])
    if hasattr(type(model), "disable_adapter"):
        selected = model.peft_config if given.get("selected_adapters") is None else given["selected_adapters"]
        prefix, folders = "", {name: folder if name == "default" else folder / name for name in selected}
    else:  # transformers' `add_adapter` wraps nothing, and saves only the active adapter.
        prefix, folders = "base_model.model.", {model.active_adapters()[0]: folder}
    file = "adapter_model.safetensors" if given.get("safe_serialization", True) else "adapter_model.bin"
    for adapter, place in folders.items():
        values = biases.values_of(adapter)
        _add_to_file(place / file, {prefix + name: values[plain_name(name)].cpu() for name in biases.tensors()})
    return result


def _find_biases(model: nn.Module) -> dict[str, Tensor]:
    """By name, so that a model need not be patched yet. PEFT itself looks after those in `modules_to_save`."""
    named: dict[str, Any] = {name: each for name, each in saved_tensors(model).items() if name.endswith(BIAS_NAMES)}
    return {
        name: each
        for name, each in in_use(model, named).items()
        if "modules_to_save" not in name and is_whole(each) and not each.is_meta
    }


def _load_adapter(load: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`PeftModel.from_pretrained` makes its model and loads into it in one call, so the class's method is wrapped."""
    adapter = inspect.signature(load).bind(model, *args, **kwargs).arguments.get("adapter_name") or "default"
    if _KEY in vars(model):
        with vars(model)[_KEY].loading(adapter):
            return load(model, *args, **kwargs)
    base = _copies(_find_biases(model))
    result = load(model, *args, **kwargs)
    loaded = _copies(_find_biases(model))
    if any(not torch.equal(base.get(name, each).to(each), each) for name, each in loaded.items()):
        biases = _biases_of(model, list(loaded))
        biases.aside[None], biases.active = base, adapter
        biases.follow()
    return result


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {plain_name(name): tensor.detach().clone() for name, tensor in tensors.items()}


def _biases_of(model: Any, names: list[str]) -> AdapterBiases:
    if _KEY not in vars(model):
        biases = vars(model)[_KEY] = AdapterBiases(model)
        model.save_pretrained = partial(save_with_biases, model, [])
        owners = [model]
        if hasattr(type(model), "disable_adapter"):
            model.disable_adapter = partial(_disable_adapter, biases)
            if not _learns_prompts(model):
                owners.append(model.base_model)
        for owner in owners:
            for method in _SWITCHES:
                if hasattr(type(owner), method):
                    setattr(owner, method, partial(_switch, biases, owner, method))
    vars(model)[_KEY].names.update(map(plain_name, names))
    return vars(model)[_KEY]


def _switch(biases: AdapterBiases, owner: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    result = getattr(type(owner), method)(owner, *args, **kwargs)
    biases.follow()
    return result


@contextmanager
def _disable_adapter(biases: AdapterBiases) -> Iterator[None]:
    try:
        with type(biases.model).disable_adapter(biases.model):
            biases.follow()
            yield
    finally:
        biases.follow()


def _active_adapter(model: Any) -> str | None:
    """The first, if there are several."""
    if not getattr(model, "has_active_enabled_adapter", True):
        return None
    if _learns_prompts(model):
        return model.active_adapter
    layer = next((each for each in model.modules() if isinstance(getattr(each, "disable_adapters", 0), bool)), None)
    return None if layer is None or layer.disable_adapters else next(iter(layer.active_adapters), None)


def _learns_prompts(model: nn.Module) -> bool:
    return "prompt_encoder" in dict(model.named_children())


def _add_to_file(file: Path, tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import load_file, save_file

    draft = file.with_suffix(f".{os.getpid()}.draft")
    if file.suffix == ".bin":
        torch.save(torch.load(file, weights_only=True) | tensors, draft)
    else:
        save_file(load_file(file) | tensors, draft, metadata={"format": "pt"})
    draft.replace(file)


after_import("peft.peft_model", lambda peft: wrap_method(peft.PeftModel, "load_adapter", _load_adapter))
after_import(
    "transformers.integrations.peft", lambda hf: wrap_method(hf.PeftAdapterMixin, "load_adapter", _load_adapter)
)
