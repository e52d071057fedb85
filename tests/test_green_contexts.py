"""Green contexts confine a stream to some of the card's SMs. Every launch must fit them, whatever ran before."""

import contextlib
import ctypes
import functools
import subprocess

import oracle
import pytest
import torch
from backends import SCHEDULES, on
from layers import GPU, assert_rows_close, looped_experts

import moe_gate
from moe_gate.cuda import green
from moe_gate.cuda.attention.schedule import deterministic_algorithms
from moe_gate.cuda.router import Call, clusters, forward, schedule
from moe_gate.cuda.router.options import Card
from moe_gate.jit import driver

CARD, SMS = torch.device("cuda", 0), 32
FLOAT32_QWEN3 = Call.of_preset(moe_gate.PRESETS["qwen3"], torch.bfloat16, CARD, torch.float32)


@functools.cache
def context_and_stream():
    """They are never destroyed, since PyTorch's allocator remembers the stream."""
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=SMS, device_id=0)
    return context, context.Stream()


def current_context():
    context = ctypes.c_void_p()
    assert driver.function("cuCtxGetCurrent")(ctypes.byref(context)) == 0
    return context.value


@pytest.fixture(params=["stream", pytest.param("context", marks=pytest.mark.filterwarnings("ignore:.*deprecated"))])
def confined(request):
    """Enters the green context by its stream, or by making it current."""

    @contextlib.contextmanager
    def confined():
        torch.cuda.synchronize()
        context, stream = context_and_stream()
        with contextlib.ExitStack() as stack:
            if request.param == "stream":
                stack.enter_context(torch.cuda.stream(stream))
            elif hasattr(context, "set_context"):
                context.set_context()
                stack.callback(context.pop_context)
            else:
                pytest.skip("this PyTorch enters a green context only by its stream")
            before = current_context()
            assert green.usable_sms(0) == SMS
            yield
            assert current_context() == before
            torch.cuda.current_stream().synchronize()
        assert green.usable_sms(0) > SMS

    return confined


@pytest.mark.gpu
@on(*SCHEDULES, "cutlass", "cutlass:float32")
@pytest.mark.parametrize("tokens", [199, 256])
def test_the_router_fits_after_a_call_on_the_whole_card(backend, tokens, confined):
    problem = backend.problem("qwen3", tokens, hidden=2048)
    first = backend.run(problem)
    with confined():
        routing = backend.run(problem)
    oracle.check(routing, problem)
    oracle.check_same_bits(backend.run(problem), first)


@pytest.mark.gpu
def test_the_experts_fit(confined):
    x, routing = GPU.normal(700, 256), GPU.routing(700, 2, 8)
    weights = GPU.normal(8, 128, 256, seed=1) / 16, GPU.normal(8, 256, 64, seed=2) / 8
    moe_gate.apply_experts(x, routing, *weights, backend="cutlass")
    with confined():
        y = moe_gate.apply_experts(x, routing, *weights, backend="cutlass")
    assert_rows_close(y, looped_experts(x, routing, *weights), roundings=8)


@pytest.mark.gpu
@pytest.mark.parametrize("is_green", [False, True])
def test_asking_for_the_sms_is_allowed_while_a_graph_is_captured(is_green):
    """Some queries of a stream end its capture with an error."""
    total = torch.zeros(1, device=CARD)
    stream, graph = context_and_stream()[1] if is_green else torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        total += green.usable_sms(0)
    graph.replay()
    assert total.item() == (SMS if is_green else torch.cuda.get_device_properties(0).multi_processor_count)


@pytest.mark.gpu
@pytest.mark.hopper
def test_attention_fits_where_its_tiles_wait_for_each_other(confined):
    def results():
        q, k, v = (GPU.normal(4, 2048, 8, 64, seed=seed).requires_grad_() for seed in range(3))
        with deterministic_algorithms(), torch.autograd.set_multithreading_enabled(False):
            out = moe_gate.attend(q, k, v, causal=True, backend="cutlass")
            return out, *torch.autograd.grad(out, (q, k, v), GPU.normal(*out.shape, seed=3))

    whole = results()
    with confined():
        confined_results = results()
    torch.testing.assert_close(confined_results, whole, atol=2e-2, rtol=2e-2)


# The rest needs no GPU. In this stand-in for the driver, stream N belongs to a green context of N SMs.
_DRIVER = """
#include <string.h>
int cuStreamGetGreenCtx(void* stream, void** context) {
  if (stream) *context = stream;
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 36 ? 2619000 : attribute == 37 ? 5120 : 0;
  return 0;
}
int cuGreenCtxGetDevResource(void* context, char* resource, int type) {
  memset(resource, 0, 144);
  if (type == 1) *(unsigned*)(resource + 96) = (unsigned)(size_t)context;
  return 0;
}
"""


@pytest.fixture
def use_stream(tmp_path, monkeypatch):
    """A pretended H100, whose occupancy query ignores green contexts."""
    command = ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=_DRIVER, text=True, check=True)
    monkeypatch.setattr(driver, "function", ctypes.CDLL(tmp_path / "driver.so").__getitem__)
    monkeypatch.setattr(green, "_all_sms", lambda _: 132)
    monkeypatch.setattr(clusters, "_measure", clusters._measure.__wrapped__)

    def ask(**query):
        ctypes.c_int.from_address(query["clusters"]).value = clusters.H100.clusters[query["size"] - 1]

    monkeypatch.setattr(clusters.KERNEL, "bind", lambda *_: ask)
    return lambda number: monkeypatch.setattr(green, "current_stream", lambda _: number)


def test_each_stream_gets_a_plan_that_fits_it(use_stream, monkeypatch):
    monkeypatch.setattr(forward, "device_arch", lambda _: "sm_90a")
    monkeypatch.setattr(forward, "with_defaults", lambda *_, **__: None)
    router = forward.Forward(FLOAT32_QWEN3)
    router._launchers = dict.fromkeys(schedule.KINDS, print)
    for stream in 0, SMS:
        use_stream(stream)
        router._plan(torch.Size([256, 2048]), False)
    plans = {context and context.sms: launch.option for (*_, context), launch in router.launches.items()}
    assert plans[None].kind == "split"
    assert plans[None].per_tile_of_tokens(128) > 8
    assert plans[SMS].kind != "split" or plans[SMS].per_tile_of_tokens(128) <= 8


def test_a_green_context_holds_no_more_clusters_than_its_sms_allow(use_stream):
    use_stream(16)
    assert clusters.measure_card(CARD) == Card((16, 8, 5, 4, 3, 2, 2, 2, *[0] * 8))
    use_stream(0)
    assert clusters.measure_card(CARD) == clusters.H100


def test_the_memory_of_a_card_is_as_fast_as_its_driver_says(use_stream):
    assert clusters._bandwidth(0) == pytest.approx(3.35e6, rel=1e-3)


def test_a_context_with_too_small_clusters_selects_after_the_gemm_or_is_named():
    problem = Call.of_preset(moe_gate.PRESETS["qwen3-next"], torch.bfloat16, CARD).problem(4096)
    card = Card((4, *[0] * 15))
    assert schedule.choose(problem, card).kind in ("tiled", "select")
    assert schedule.choose(problem._replace(float32_weight=True), card).kind == "select"
    with pytest.raises(ValueError, match="green context"):
        schedule.choose(problem._replace(batch_invariant=True), card)
