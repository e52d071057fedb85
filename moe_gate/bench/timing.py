"""Two clocks. Each takes calls that do the same work on different tensors, and gives microseconds per call."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

Call = Callable[[], object]

_REPLAYS = 21
_WALL_ROUNDS = 7
_WALL_ROUND_SECONDS = 0.02


def graph_time(calls: Sequence[Call], device: torch.device) -> float:
    """GPU time, from replaying all the calls as one CUDA graph.

    The L2 is emptied before each replay and no two calls share an input, so every call reads from memory, as a
    router does in a model.
    """
    # Warm up on the stream that captures: cuBLAS cannot make a stream's workspace during capture.
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()

    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    filler = torch.zeros(2 * cache_bytes, dtype=torch.float32, device=device)
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPLAYS)]
    for start, end in spans:
        # Reading leaves no dirty lines to write back, and keeps the GPU busy while the host submits the graph.
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize(device)
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in spans) / len(calls)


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
