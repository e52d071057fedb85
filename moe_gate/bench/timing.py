"""The clocks. Each takes calls that do the same work on different tensors, and gives microseconds per call."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F

Call = Callable[[], object]

_REPLAYS = 21
_WALL_ROUNDS = 7
_WALL_ROUND_SECONDS = 0.02


def graph_time(calls: Sequence[Call], device: torch.device, replays: int = _REPLAYS) -> float:
    """GPU time, from replaying all the calls as one CUDA graph.

    The L2 is emptied before each replay and no two calls share an input, so every call reads from memory, as a
    router does in a model.
    """
    # Warm up on the stream that captures: cuBLAS cannot make a stream's workspace during capture.
    (stream, first_graph), graph = _capture_site(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        # `torch.cuda.graph` would also collect garbage, for longer than all of this takes.
        graph.capture_begin(pool=first_graph.pool())
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()

    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    filler = torch.zeros(2 * cache_bytes, dtype=torch.float32, device=device)
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(replays)]
    for start, end in spans:
        # Reading leaves no dirty lines to write back, and keeps the GPU busy while the host submits the graph.
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize(device)
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in spans) / len(calls)


class BehindNorm:
    """Times what a router adds behind the RMSNorm that writes its tokens, as in a model.

    Back to back, each call would set up and prefetch while the one before it runs. A norm allows none of that.
    """

    def __init__(self, tokens: Sequence[torch.Tensor], replays: int = _REPLAYS) -> None:
        self._tokens, self._replays, self._gain = tokens, replays, torch.ones_like(tokens[0][0])
        self._norms = self._time([lambda _: None] * len(tokens), _REPLAYS)

    def time(self, routers: Sequence[Callable[[torch.Tensor], object]]) -> float:
        """There is a router for each of the tensors of tokens."""
        return self._time(routers, self._replays) - self._norms

    def _time(self, routers: Sequence[Callable[[torch.Tensor], object]], replays: int) -> float:
        def layer(router: Callable[[torch.Tensor], object], x: torch.Tensor) -> None:
            router(F.rms_norm(x, self._gain.shape, self._gain))

        calls = [partial(layer, *pair) for pair in zip(routers, self._tokens, strict=True)]
        return graph_time(calls, self._gain.device, replays)


@cache
def _capture_site(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph whose memory pool all others share. A pool each would pile up in the allocator's cache."""
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        torch.zeros(1, device=device)
    return stream, graph


def copy_time(source: torch.Tensor) -> float:
    """The time of a plain copy. A graph hands it to the copy engine, which for a large one is slower than a kernel."""
    calls = [partial(torch.empty_like(source).copy_, source)]
    eager = wall_time(calls, source.device)
    return min(eager, graph_time(calls, source.device)) if source.is_cuda else eager


def wall_time(calls: Sequence[Call], device: torch.device) -> float:
    """Wall-clock time of calls made back to back: the host's cost or the device's, whichever is greater."""

    def seconds_per_call(passes: int) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            for call in calls:
                call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / (passes * len(calls))

    seconds_per_call(1)  # Builds and compiles.
    passes = max(1, round(_WALL_ROUND_SECONDS / (seconds_per_call(1) * len(calls))))
    return 1e6 * statistics.median(seconds_per_call(passes) for _ in range(_WALL_ROUNDS))
