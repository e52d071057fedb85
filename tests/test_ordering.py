"""Our kernels start before their predecessors end. However a training run is queued, its bits must be the same."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn

import moe_gate
from moe_gate.cuda.router import force_schedule

STEPS, HIDDEN = 3, 512


def make_stack(device, backend, experts=128):
    torch.manual_seed(0)
    place = {"backend": backend, "device": device, "dtype": torch.bfloat16}
    gates = [moe_gate.TopKGate(HIDDEN, experts, 8, balance_coeff=0.01, **place) for _ in range(3)]
    return nn.ModuleList(moe_gate.MoE(gate, 128) for gate in gates)


@contextlib.contextmanager
def launched_headers():
    """The header of each kernel that is launched. Autograd stays on this thread, which is the one that is watched."""
    headers, before = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: headers.add(frame.f_code.co_filename.removeprefix("<kernels/").rstrip(">")))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield headers
    finally:
        sys.setprofile(before)


def step(stack, x, wait=None):
    """One step of sign descent. Returns the loss, the gradients, and what the updated layers compute in inference."""

    def through_layers(y):
        for layer in stack:
            y = layer(y)  # With nothing in between, each layer's first kernel directly follows another's last.
            if wait:
                wait()
                if y.requires_grad:
                    y.register_hook(lambda _: wait())
            y = y * 64 + x if layer is stack[1] else y
        return y

    parameters = list(stack.parameters())
    loss = moe_gate.add_auxiliary_losses(stack, (through_layers(x).float() * x).sum() / len(x))
    loss.backward()
    gradients = [parameter.grad for parameter in parameters]
    with torch.no_grad():
        for parameter in parameters:
            parameter.sub_(parameter.grad.sign(), alpha=3e-4)
            parameter.grad = None
        return loss.detach(), *gradients, through_layers(x)


def train(stack, batches, wait=None):
    return [result for x in batches for result in step(stack, x, wait)]


@pytest.fixture
def kind(request):
    with force_schedule(request.param):
        yield request.param


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("tokens", "experts", "kind"),
    [
        (1, 128, "decode"),
        (7, 128, "decode"),
        (199, 128, "split"),
        (8192, 128, "persistent"),
        (199, 384, "tiled"),
        (16384, 384, "tiled"),
        (24576, 384, "tiled"),  # So large a batch waits for an idle card.
    ],
    indirect=["kind"],
)
def test_training_gives_the_same_bits_back_to_back_in_a_graph_and_with_waits(tokens, experts, kind):
    initial = make_stack("cuda", "cutlass", experts)
    batches = torch.randn(STEPS, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    waiting, queued, replayed = (copy.deepcopy(initial) for _ in range(3))

    with launched_headers() as headers:
        expected = [*train(waiting, batches, torch.cuda.synchronize), *waiting.parameters()]
    assert {f"router/{kind}.cuh", "router/backward.cuh"} <= headers
    assert {"experts", "permute"} <= {header.partition("/")[0] for header in headers}
    assert all(result.isfinite().all() for result in expected)
    assert not any(map(torch.equal, waiting.parameters(), initial.parameters()))

    torch.cuda._sleep(10**8)  # The host gets ahead of the device, so that the kernels really follow each other.
    in_a_queue = [*train(queued, batches), *queued.parameters()]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(replayed, batches[0])
    torch.cuda.synchronize()
    replayed.load_state_dict(initial.state_dict())
    with torch.cuda.graph(graph, stream=stream):
        in_a_graph = [*train(replayed, batches), *replayed.parameters()]
    graph.replay()

    for results in in_a_queue, in_a_graph:
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
