"""The layouts that the experts' kernels read in place."""

from torch import Tensor

from moe_gate.cuda.structs import aligned


def is_transposed(weight: Tensor) -> bool:
    """Whether each expert's matrix lies in memory as `[inputs, outputs]`."""
    return not weight.is_contiguous() and weight.mT.is_contiguous()


def readable(weight: Tensor) -> Tensor:
    """The weight, or a copy if the kernels cannot read it in place."""
    if is_transposed(weight):
        return weight.clone() if weight.data_ptr() % 16 else weight
    return aligned(weight)


def empty_gradient(weight: Tensor) -> Tensor:
    """Laid out as `readable` gives the weight."""
    return weight.new_empty(*weight.mT.shape).mT if is_transposed(weight) else weight.new_empty(*weight.shape)
