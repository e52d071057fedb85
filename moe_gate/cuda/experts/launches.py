"""All that the shapes, strides and dtypes of a call settle. A call is then two allocations and its launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_gate.cuda.experts.operands import Operands, Saved
from moe_gate.interop.torch_internals import current_device, empty_on_current_device

_ALIGNED = Operands._fields.index("down_scales") + 1  # The operands up to this one must start on 16 bytes.


class Launches:
    def __init__(self, x: Tensor, sms: int, scratch_bytes: int) -> None:
        self.sms, self.device = sms, x.get_device()
        self._scratch = (scratch_bytes,), (1,), torch.uint8
        self._result = tuple(x.shape), x.new_empty(x.shape, device="meta").stride(), x.dtype

    def try_call(
        self, operands: Sequence[Tensor | None], out: Tensor | None, saved: Saved | None = None
    ) -> Tensor | None:
        """Returns None if an operand does not start on 16 bytes, or another device is current."""
        at = [0 if each is None else each.data_ptr() for each in operands]
        x, _, up_proj, down_proj, up_bias, down_bias, up_scales, down_scales = at[:_ALIGNED]
        if (x | up_proj | down_proj | up_bias | down_bias | up_scales | down_scales) % 16:
            return None
        if current_device() != self.device:
            return None
        y = empty_on_current_device(*self._result) if out is None else out
        scratch = empty_on_current_device(*self._scratch)
        self.launch(at, scratch.data_ptr(), y.data_ptr(), saved)
        if out is not None:
            torch.autograd.graph.increment_version(out)  # So that autograd refuses a graph that saved its old values.
        return y

    def call(self, operands: Operands, saved: Saved | None) -> Tensor:
        """For operands that are readable."""
        y, scratch = operands.x.new_empty(self._result[0]), operands.x.new_empty(self._scratch[0], dtype=torch.uint8)
        at = [0 if each is None else each.data_ptr() for each in operands]
        self.launch(at, scratch.data_ptr(), y.data_ptr(), saved)
        return y

    def launch(self, addresses: list[int], scratch: int, y: int, saved: Saved | None) -> None:
        """`addresses` are those of the `Operands`, and 0 for None."""
        raise NotImplementedError


def routing_fields(operands: Operands) -> dict[str, int]:
    """The kernels' arguments that say how to read the ids."""
    indices, expert_map = operands.indices, operands.expert_map
    return {
        "int64_ids": indices is not None and indices.dtype == torch.int64,
        "mapped_experts": 0 if expert_map is None else len(expert_map),
        "int64_map": expert_map is not None and expert_map.dtype == torch.int64,
    }
