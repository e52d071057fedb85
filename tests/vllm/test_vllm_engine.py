"""Real engines on a GPU, with and without the plug-in. They all start side by side, on one card."""

import importlib.metadata
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import checkpoints
import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.hopper,
    pytest.mark.skipif(not any(importlib.metadata.distributions(name="vllm")), reason="needs vLLM"),
]

PATIENCE = os.environ.get("PATIENCE", "900")
"""Seconds. With an empty cache, most of them go to nvcc."""
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_MLA_DISABLE": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "WARN",
    "PYTHONUNBUFFERED": "1",
    "PATIENCE": PATIENCE,
}
STOCK_KERNELS = "fused_moe_kernel|topkGating|grouped_topk|matmul_ogs"
EAGER = {"enforce_eager": True}
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [1, 8, 136]}}
TWO_RANKS = EAGER | {
    "tensor_parallel_size": 2,
    "distributed_executor_backend": "external_launcher",
    "disable_custom_all_reduce": True,
}
EXPERT_PARALLEL = TWO_RANKS | {"enable_expert_parallel": True}
MARKS_PADDING = {"VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_MOE_SKIP_PADDING": "1"}
REBALANCING = {"num_redundant_experts": 2, "window_size": 4, "step_interval": 4, "use_async": False}


class Engine(NamedTuple):
    family: str
    format: str | None = None
    options: dict = EAGER
    stock: str | None = None
    """The engine to compare with. One that has none is stock itself."""
    expand: bool = False
    environment: dict | None = None


# Stock runs the 4-bit checkpoints expanded to bfloat16, which needs none of vLLM's optional kernels.
ENGINES = {
    "stock-qwen3": Engine("qwen3"),
    "stock-deepseek": Engine("deepseek", "int4", expand=True),
    "stock-gpt-oss": Engine("gpt-oss", "mxfp4", expand=True),
    "stock-fp8": Engine("qwen3", "fp8"),
    "stock-mxfp4": Engine("gpt-oss", "mxfp4"),
    "bfloat16": Engine("qwen3", None, GRAPHS, "stock-qwen3"),
    "padding": Engine("qwen3", None, GRAPHS, "stock-qwen3", environment=MARKS_PADDING),
    "fp8": Engine("qwen3", "fp8", GRAPHS, "stock-fp8"),
    "int4": Engine("deepseek", "int4", GRAPHS, "stock-deepseek"),
    "mxfp4": Engine("gpt-oss", "mxfp4", GRAPHS, "stock-gpt-oss"),
    "tensor-parallel": Engine("deepseek", "int4", TWO_RANKS, "stock-deepseek"),
    "expert-parallel": Engine("qwen3", None, EXPERT_PARALLEL, "stock-qwen3"),
    "eplb": Engine("qwen3", "fp8", EXPERT_PARALLEL | {"enable_eplb": True, "eplb_config": REBALANCING}, "stock-fp8"),
}
PAIRS = [(name, engine.stock) for name, engine in ENGINES.items() if engine.stock] + [("mxfp4", "stock-mxfp4")]


def start(name, engine, folder):
    model = folder / name
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks = engine.options.get("tensor_parallel_size", 1)
    for rank in range(ranks):
        env = os.environ | ENVIRONMENT | (engine.environment or {}) | {"VLLM_CACHE_ROOT": str(folder / name / "cache")}
        env["VLLM_PLUGINS"] = "moe_gate" if engine.stock else ""
        if ranks > 1:  # NCCL takes two ranks on one card if it believes that they are on two hosts.
            env |= {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks), "NCCL_HOSTID": f"{name}-{rank}"}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        arguments = Path(__file__).with_name("serve.py"), model, model / f"{rank}.json", json.dumps(engine.options)
        with open(model / f"{rank}.log", "w", encoding="utf-8") as log:
            yield subprocess.Popen([sys.executable, *arguments], env=env, stdout=log, stderr=log)


@pytest.fixture(scope="module")
def finished(request, tmp_path_factory):
    """The folder with the results and logs of the engines that the selected tests need."""
    folder, children = tmp_path_factory.mktemp("engines"), []
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    needed = {name: engine for name, engine in ENGINES.items() if any(name in each.values() for each in chosen)}
    for name, engine in needed.items():  # Before any engine starts, since PyTorch's threads crawl on a busy machine.
        checkpoints.write(folder / name, engine.family, engine.format, expand=engine.expand)
    deadline = time.monotonic() + int(PATIENCE)
    try:
        for name, engine in needed.items():
            children.extend(start(name, engine, folder))
        while time.monotonic() < deadline and any(child.poll() is None for child in children):
            time.sleep(0.2)
    finally:
        for child in children:
            child.kill()
            child.wait()
    return folder


def read(folder, name):
    logs = [path.read_text(encoding="utf-8", errors="replace") for path in sorted(folder.glob(f"{name}/*.log"))]
    results = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob(f"{name}/[0-9].json"))]
    if len(results) < len(logs):
        pytest.fail(f"{name} did not finish:\n" + "\n".join(log[-1500:] for log in logs), pytrace=False)
    print(name, *re.findall(r"(?:moe_gate (?:runs|leaves)|started in|finished in) .*", logs[0]), sep="; ")
    return results


def errors(ours, stock):
    """The relative error of the centred log-probabilities at each step, while both have generated the same tokens."""
    for mine, theirs in zip(ours, stock, strict=True):
        got, expected = (torch.tensor(each["logprobs"]) for each in (mine, theirs))
        got, expected = got - got.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
        for step, (my_token, their_token) in enumerate(zip(mine["tokens"], theirs["tokens"], strict=True)):
            yield float((got[step] - expected[step]).norm() / expected[step].norm())
            if my_token != their_token:
                break


@pytest.mark.parametrize(("name", "stock"), PAIRS)
def test_an_engine_gives_stocks_log_probabilities(finished, name, stock):
    ranks, (expected,) = read(finished, name), read(finished, stock)
    assert not [kernel for kernel in expected["kernels"] if "moe_gate" in kernel]
    assert any(re.search(STOCK_KERNELS, kernel) for kernel in expected["kernels"]), expected["kernels"]
    for result in ranks:
        ours = sorted(set(re.findall(r"moe_gate::[\w:]*?(\w+_kernel)", " ".join(result["kernels"]))))
        found = torch.tensor(list(errors(result["outputs"], expected["outputs"])))
        quantiles = found.quantile(torch.tensor([0.25, 0.5, 0.75, 0.9, 1.0])).tolist()
        print(ours, f"{len(found)} steps, errors at 25, 50, 75, 90 and 100%:", *(f"{each:.4f}" for each in quantiles))

        kinds = ["select"] if ENGINES[name].family == "gpt-oss" else ["decode", "split", "tiled_gemm", "persistent"]
        assert any(f"{kind}_kernel" in ours for kind in kinds) and "gemm_kernel" in ours, result["kernels"]
        assert not [each for each in result["kernels"] if re.search(STOCK_KERNELS, each)]
        assert name != "padding" or any("logical_not" in each for each in result["kernels"])
        # Rounding changes an expert of a few tokens, which then differ by tenths. Wrong experts give errors near 1.
        assert found.median() < (0.08 if ENGINES[name].format == "fp8" else 0.02)
        assert found.mean() < (0.25 if ENGINES[name].format == "fp8" else 0.12)
