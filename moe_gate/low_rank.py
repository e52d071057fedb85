"""`LowRank`: a LoRA adapter for one projection of all the experts."""

from dataclasses import dataclass

from torch import Tensor

from moe_gate.settings import check_number, check_type, store_plain


@dataclass(frozen=True, eq=False, repr=False)
class LowRank:
    """Adds `scale * b @ a` to a projection, without ever forming that product. It holds the given tensors themselves.

    The factors may have any strides and any float dtype. They are rounded to the tokens' dtype as they are used. Their
    gradients have the factors' dtype, with the precision and the range of the tokens', as under autocast.

    Args:
        a: `[experts, rank, inputs]`.
        b: `[experts, outputs, rank]`.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0

    def __post_init__(self) -> None:
        a, b = self.a, self.b
        for name, factor, sizes in ("a", a, "rank, inputs"), ("b", b, "outputs, rank"):
            check_type(name, factor, Tensor, "a tensor")
            if factor.ndim != 3 or not factor.is_floating_point() or factor.element_size() < 2:
                raise ValueError(
                    f"{name} is {factor.dtype} {list(factor.shape)}, but must be floats [experts, {sizes}]"
                )
        if a.shape[1] == 0:
            raise ValueError(f"a has shape {list(a.shape)}, but its rank, the second size, must be at least 1")
        if b.shape[0] != a.shape[0] or b.shape[2] != a.shape[1]:
            raise ValueError(f"b has shape {list(b.shape)}, but must be [{a.shape[0]}, outputs, {a.shape[1]}]")
        store_plain(self, scale=check_number("scale", self.scale))

    @property
    def rank(self) -> int:
        return self.a.shape[1]

    def __repr__(self) -> str:
        return f"LowRank(a={list(self.a.shape)}, b={list(self.b.shape)}, scale={self.scale})"
