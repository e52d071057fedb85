"""Layers whose experts are spread over ranks, and their comparison with one process that has all the tokens."""

import torch
import torch.distributed as dist
from layers import Place
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from moe_gate import MoE, TopKGate

EXPERTS, HIDDEN, TOKENS = 8, 64, 40
EVERY_OPTION = {"activation": "gelu", "bias": True, "weigh_inputs": True, "shared_gate": True}


class Scales(nn.Module):
    """Experts with a parameter, a buffer and a constant."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(EXPERTS, HIDDEN))
        self.register_buffer("factor", torch.empty(EXPERTS))
        self.register_buffer("half_of", torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.weight)
        self.factor = 1.0 + torch.arange(EXPERTS).to(self.factor)
        self.half_of.fill_(0.5)

    def forward(self, rows, offsets):
        owners = torch.bucketize(torch.arange(len(rows), device=rows.device), offsets[:-1], right=True)
        return (rows * self.weight[owners] * self.factor[owners, None] * self.half_of).to(rows.dtype)


class Idle(Scales):
    """With no rows, its result has no graph."""

    def forward(self, rows, offsets):
        return super().forward(rows, offsets) if len(rows) else rows.new_zeros(rows.shape)


class CountExchanges(TorchDispatchMode):
    """It lies outside the checkpoint's own mode, so it sees only what really runs."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += "all_to_all" in str(op)
        return op(*args, **kwargs or {})


def make_layer(world, group=None, *, experts=None, gate=None, seed=0, dtype=None, device=None, **options):
    """`experts` and `gate` are functions that make them."""
    torch.manual_seed(seed)
    dtype = dtype or world.dtype
    with torch.device(device or world.device):
        gate = gate() if gate else TopKGate(HIDDEN, EXPERTS, 2, backend=world.backend)
        options |= {"experts": experts().to(dtype)} if experts else {"intermediate_size": 16} | options
        options.setdefault("shared_intermediate_size", 16)
        options.setdefault("backend", Place(world.device, world.backend).backend_for(dtype))
        return MoE(gate.to(dtype), **options, expert_group=group, dtype=dtype)


def tokens(world, count=TOKENS, dtype=None, seed=0):
    x = torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(seed))
    return x.to(world.device, dtype or world.dtype)


def own_part(world, counts=None):
    """This rank's slice of the tokens, given how many each rank has."""
    counts = counts or [TOKENS // world.size] * world.size
    return slice(sum(counts[: world.rank]), sum(counts[: world.rank + 1]))


def step(layer, x, scale=1.0, **arguments):
    """The result and the tokens' gradient. Like `torch.empty(0, hidden)`, no tokens need no gradient."""
    x = x.clone().requires_grad_(len(x) > 0)
    y = layer(x, **arguments)
    (y.float().square().sum() * scale).backward()
    return [y.detach(), x.grad if len(x) else x]


def unfinished_collectives():
    """How many functional collectives nobody has waited for."""
    return torch._C._distributed_c10d._get_work_registry_size()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def average_plain_gradients(layer, group=None):
    for parameter in layer.parameters():
        if parameter.grad is not None and not hasattr(parameter, "full_tensor"):
            dist.all_reduce(parameter.grad.div_(dist.get_world_size(group)), group=group)


def gradients(layer):
    """In the order of the names, since PEFT changes that of the parameters."""
    named = {name.replace("_checkpoint_wrapped_module.", ""): each for name, each in layer.named_parameters()}
    return [whole(named[name].grad) for name in sorted(named) if named[name].requires_grad]


def assert_close(actual, expected, rounded=False):
    """Each tensor, to within a few roundings of its largest element. With `rounded`, those of 16 bits."""
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = 3e-2 if rounded or wanted.element_size() == 2 else 1e-5
        largest = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * largest, check_dtype=not rounded)


def assert_like_one_process(world, layer, alone, counts=None, *, x=None, run=None, rounded=False, **arguments):
    """One step of each. `arguments` have a value for every token, and `run` stands in for a call of the layer."""
    x, part = tokens(world, sum(counts or [TOKENS])) if x is None else x, own_part(world, counts)
    results = step(layer if run is None else run, x[part], **{name: each[part] for name, each in arguments.items()})
    expected = step(alone, x, **arguments)
    average_plain_gradients(layer)
    mean_gradients = [each / world.size for each in gradients(alone)]
    assert_close([*results, *gradients(layer)], [each[part] for each in expected] + mean_gradients, rounded)
