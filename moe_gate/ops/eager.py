"""When a verb may skip PyTorch's dispatcher, and what the kernels' gradients cannot do."""

import torch
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float})


def is_plain(*arguments: object) -> bool:
    """False under a tracer or a dispatch mode, and for a tensor subclass, whose address may not be its data's."""
    return not is_compiling() and _PLAIN.issuperset(map(type, arguments)) and not _len_torch_dispatch_stack()


def is_eager(*arguments: object) -> bool:
    """`is_plain`, but true under a dispatch mode, which may cover only one of a checkpoint's two passes."""
    return not is_compiling() and _PLAIN.issuperset(map(type, arguments))


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("moe_gate's kernels have no double backward: use backend='torch' with create_graph=True")
