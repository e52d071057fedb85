"""The base of experts whose projections may be `QuantizedWeight`s: assigning, casting and loading them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_gate.formats import GROUP
from moe_gate.interop.torch_internals import is_fsdp_managed, module_attribute
from moe_gate.nn.moe.packing import Packing, fp8_weight, pack, packing_of, saved_packing
from moe_gate.nn.moe.stored_bytes import StoredBytes, protect
from moe_gate.nn.parallel.dtensors import is_dtensor, local_part, sharded_like
from moe_gate.operators import is_plain
from moe_gate.projection import Layout
from moe_gate.quantized import QuantizedWeight

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_VIEW = "moe_gate_view"


class _View(NamedTuple):
    """Spares a call the microseconds of unpacking. It is kept on the data's parameter, and so is freed with it."""

    addresses: tuple[int, int]
    weight: QuantizedWeight

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickle leaves it out.


class QuantizableExperts(nn.Module):
    """A projection is a parameter until a `QuantizedWeight` is assigned to it, or loaded into it.

    From then on the module holds the two parameters that `Packing` describes, and the attribute is a view of them.
    Of sharded experts, it is this rank's part.
    """

    packings: Mapping[str, Packing] = {}
    """Of the projections that are quantised, by name."""
    token_dtype: torch.dtype
    """The dtype that the quantised projections would have if they were not. Casts of the module change it."""
    unquantized_order: tuple[str, ...] = ()
    """The names of the parameters before any was quantised."""

    def stores_transposed(self) -> bool:
        """Whether a projection that is not quantised is `[experts, inputs, outputs]`."""
        return vars(self).get("is_transposed", False)

    def stacks_halves(self, name: str) -> bool:
        """Whether the projection's outputs are the gate's and then the up projection's."""
        return name == "gate_up_proj"

    def projection_names(self) -> list[str]:
        return [name for name in PROJECTIONS if name in self.packings or hasattr(self, name)]

    def stored(self, name: str) -> list[Any]:
        """The parameters that hold a projection: its weight, or its data and its scales."""
        if name not in self.packings:
            return [module_attribute(self, name)]
        data, scales = self.packings[name].keys(name)
        return [module_attribute(self, data), module_attribute(self, scales)]

    def stored_keys(self) -> list[str]:
        """The names of the parameters that hold bytes."""
        return [key for name in sorted(self.packings) for key in self.packings[name].keys(name)]

    def projection_shape(self, name: str) -> tuple[int, int, int]:
        """`[experts, outputs, inputs]`, however it is stored or sharded."""
        experts, outputs, inputs, *_ = self.stored(name)[0].shape
        if name in self.packings:
            return experts, outputs, inputs * {"fp8": 1, "mxfp4": GROUP, "int4": 8}[self.packings[name].format]
        return (experts, inputs, outputs) if self.stores_transposed() else (experts, outputs, inputs)

    def unquantized_shape(self, name: str) -> tuple[int, ...]:
        """That of the projection's parameter, if it is not quantised."""
        experts, outputs, inputs = self.projection_shape(name)
        return (experts, inputs, outputs) if self.stores_transposed() else (experts, outputs, inputs)

    def layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        packing = self.packings.get(name)
        return Layout(shape[0], shape[1], shape[2], *((packing.format, packing.scales_dtype) if packing else ()))

    def projection(self, name: str) -> Any:
        """The attribute of that name, without the microseconds that Python takes to reach `__getattr__`."""
        if (packing := self.packings.get(name)) is None:
            return module_attribute(self, name)
        data, scales = self.stored(name)
        if is_compiling() or type(data) not in (StoredBytes, nn.Parameter):
            return packing.unpack(local_part(data), local_part(scales))
        view, addresses = vars(data).get(_VIEW), (data.data_ptr(), scales.data_ptr())
        if view is None or view.addresses != addresses:
            if not is_plain():
                return packing.unpack(data, scales)
            with torch.inference_mode(False):
                view = vars(data)[_VIEW] = _View(addresses, packing.unpack(Tensor.detach(data), Tensor.detach(scales)))
        return view.weight

    def dequantize_(self) -> None:
        """Makes each quantised projection a frozen parameter of `token_dtype`, which its bias then has too."""
        for name in [each for each in PROJECTIONS if each in self.packings]:
            floats = self.projection(name).dequantize(self.token_dtype)
            floats = floats.mT.contiguous() if self.stores_transposed() else floats
            setattr(self, name, nn.Parameter(sharded_like(floats, self.stored(name)[0]), requires_grad=False))
            if (bias := getattr(self, f"{name}_bias", None)) is not None:
                bias.data = bias.data.to(floats.dtype)

    def __getattr__(self, name: str) -> Any:
        return self.projection(name) if name in self.packings else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, QuantizedWeight):
            self._assign(name, value)
        elif name in self.packings:
            if not isinstance(value, nn.Parameter):
                raise TypeError(f"{name} takes a QuantizedWeight or a torch.nn.Parameter, not a {type(value).__name__}")
            self._replace(name, None, {name: value})
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._protect_bytes()  # They are pickled as plain parameters.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name in self.stored_keys():
            protect(param)

    def _protect_bytes(self) -> None:
        for key in self.stored_keys():
            protect(getattr(self, key))

    def _assign(self, name: str, weight: QuantizedWeight) -> None:
        if name not in self.projection_names():
            raise ValueError(f"a QuantizedWeight can be assigned to {self.projection_names()}, but not to {name!r}")
        shape, like = self.projection_shape(name), self.stored(name)[0]
        held = (len(local_part(like)), *shape[1:])
        if weight.shape not in (shape, held):
            expected = " or ".join(str(list(each)) for each in dict.fromkeys([shape, held]))
            raise ValueError(f"the weight has shape {list(weight.shape)}, but {name} must be {expected}")
        self._store(name, packing_of(weight, self.stacks_halves(name)), [sharded_like(t, like) for t in pack(weight)])

    def _store(self, name: str, packing: Packing, tensors: list[Tensor]) -> None:
        parameters = [nn.Parameter(each, requires_grad=False) for each in tensors]
        self._replace(name, packing, dict(zip(packing.keys(name), parameters, strict=True)))

    def _replace(self, name: str, packing: Packing | None, parameters: dict[str, nn.Parameter]) -> None:
        if is_fsdp_managed(self):
            raise ValueError(f"{name} cannot change its format after fully_shard: quantise the experts first")
        if not self.unquantized_order:
            self.unquantized_order = tuple(dict(self.named_parameters(recurse=False)))
        if name not in self.packings:
            self.token_dtype = self.stored(name)[0].dtype
        for key in self.packings[name].keys(name) if name in self.packings else (name,):
            delattr(self, key)
        others = {key: each for key, each in self.packings.items() if key != name}
        self.packings = others | ({name: packing} if packing else {})
        for key, parameter in parameters.items():
            self.register_parameter(key, parameter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `to`, `half`, `type` and the like call. It moves a quantised projection, and changes nothing else of it.

        That projection's float32 bias stays float32.
        """
        stored = [each for name in self.packings for each in self.stored(name)]
        biases = [getattr(self, f"{name}_bias", None) for name in self.packings]
        kept = [t for bias in biases if bias is not None and bias.dtype == torch.float32 for t in (bias, bias.grad)]

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if any(tensor is each for each in stored):
                is_harmed = (result.dtype, result.stride()) != (tensor.dtype, tensor.stride())
            else:
                is_harmed = result.itemsize < 4 and any(tensor is each for each in kept)
            return tensor.to(result.device) if is_harmed else result

        for each in stored:
            vars(each).pop(_VIEW, None)  # It would keep the old device's memory.
        if stored:
            self.token_dtype = fn(torch.empty(0, dtype=self.token_dtype, device=stored[0].device)).dtype
        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        self._protect_bytes()  # A move to or from the meta device makes new parameters.
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        """The dictionary is PyTorch's copy, and may be changed. No weight is dropped until all have been checked."""
        saved = {name: self._pack_saved(name, prefix + name, state_dict) for name in self.projection_names()}
        for name, packing in saved.items():
            if packing and name not in self.packings:
                self._make_room(name, packing, local_metadata.get("assign_to_params_buffers", False))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _pack_saved(self, name: str, key: str, state_dict: dict[str, Any]) -> Packing | None:
        """Rewrites a projection's entries as the module is to store them. Returns None if that is as floats."""
        if key in state_dict and f"{key}_scale_inv" in state_dict:  # As transformers' `FP8Experts` hold them.
            weight = fp8_weight(state_dict.pop(key), state_dict.pop(f"{key}_scale_inv"), self.stacks_halves(name))
            state_dict.update(zip(packing_of(weight, False).keys(key), pack(weight), strict=True))
        elif key in state_dict and name in self.packings:
            tensors = self._quantize_saved(name, key, state_dict.pop(key))
            state_dict.update(zip(self.packings[name].keys(key), tensors, strict=True))
        if packing := saved_packing(state_dict, key):
            self._check_saved(name, key, packing, [state_dict[each] for each in packing.keys(key)])
        return packing

    def _check_saved(self, name: str, key: str, saved: Packing, tensors: list[Tensor]) -> None:
        """PyTorch would cast a tensor of the wrong dtype."""
        if self.packings.get(name, saved) != saved:
            raise ValueError(
                f"{key} is {saved} in the checkpoint, and {self.packings[name]} in the layer: "
                "load it into a layer that is not quantised"
            )
        expected = pack(saved.empty(self.projection_shape(name), "meta"))
        for part, got, wanted in zip(saved.keys(key), tensors, expected, strict=True):
            if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
                raise ValueError(
                    f"{part} is {got.dtype} {list(got.shape)}, but must be {wanted.dtype} {list(wanted.shape)}"
                )
            if is_dtensor(got) != is_dtensor(self.stored(name)[0]):
                raise ValueError(f"{part} must be a DTensor if the experts are sharded, and only then")

    @torch.inference_mode(False)  # The layer may be trained later, as after any other load.
    def _make_room(self, name: str, packing: Packing, will_be_assigned: bool) -> None:
        like = self.stored(name)[0]
        shape = len(local_part(like)), *self.projection_shape(name)[1:]
        empty = packing.empty(shape, "meta" if will_be_assigned else like.device)
        self._store(name, packing, [sharded_like(each, like) for each in pack(empty)])

    def _quantize_saved(self, name: str, key: str, saved: Tensor) -> list[Tensor]:
        if saved.shape != (shape := self.unquantized_shape(name)):
            raise ValueError(f"{key} has shape {list(saved.shape)}, but must be {list(shape)}")
        floats, like = local_part(saved).mT if self.stores_transposed() else local_part(saved), self.stored(name)[0]
        weight = self.packings[name].empty(floats.shape, floats.device if like.is_meta else like.device)
        return [sharded_like(each, saved) for each in pack(weight.copy_(floats))]


def quantized_experts(model: nn.Module) -> list[QuantizableExperts]:
    """Those of the model's experts that have a quantised projection."""
    return [each for each in model.modules() if isinstance(each, QuantizableExperts) and each.packings]
