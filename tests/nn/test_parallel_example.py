"""`examples/train_parallel.py` on a tiny model, against a plain training loop in one process."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import train_parallel as example
from full_disk import full_disk
from language_model import LanguageModel, draw_batch, read_text
from parallel_cases import CountExchanges
from ranks import LOOPBACK, PATIENCE, on_ranks, only
from train_parallel import parse, train

import moe_gate

ROOT = Path(__file__).parents[2]
TINY = [*["--layers", "2", "--width", "32", "--context", "16", "--batch-size", "8", "--lr", "0.1"], "--text", __file__]


def arguments(world, folder, flags):
    backend = "auto" if "float32" in flags else world.backend  # The experts' GEMMs take only 16 bits.
    return parse([*TINY, "--out", str(folder), "--backend", backend, *flags.split()], world.size)


def one_process(args, device):
    """With no sharding, no checkpointing and no micro-batches, and in float32."""
    args.backend = "auto"
    with torch.device("meta"):
        model = LanguageModel(args, autocast=False)
    model.to_empty(device=device)
    torch.manual_seed(args.seed)
    for module in model.blocks, model.embedding, model.head:
        module.apply(example.reset)
    model.reset_parameters()
    optimizer, (text, _), losses = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95)), read_text(args), {}
    for step in range(1, args.steps + 1):
        optimizer.param_groups[0]["lr"] = example.learning_rate(args, step)
        loss = model(draw_batch(text, args, step, device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), example.MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        moe_gate.update_selection_bias(
            model, example.BIAS_RATES["loss-free"]
        )  # Equal loads on all ranks change no sign.
        losses[step] = loss.item()
    return losses


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 1e-2)])
@on_ranks
def test_its_losses_are_one_process_also_across_a_change_of_mesh(world, dtype, tolerance, tmp_path):
    device, losses = torch.device(world.device), {}
    for flags in "--steps 2", f"--steps 5 --expert-ranks {world.size // 2}":
        losses |= train(args := arguments(world, tmp_path, f"{flags} --dtype {dtype}"), device)
    assert losses == pytest.approx(one_process(args, device), rel=tolerance)
    assert losses[5] < losses[1] - 1


@on_ranks
def test_selective_checkpointing_gives_the_same_losses_without_a_second_exchange(world, tmp_path):
    for expert_ranks in world.size, world.size // 2:
        losses, exchanges = [], []
        for flag in "", "--selective":
            flags = f"--steps 2 --layers 1 --micro-batches 1 --expert-ranks {expert_ranks} {flag}"
            with CountExchanges() as counter:
                args = arguments(world, tmp_path / f"{expert_ranks}{flag}", flags)
                losses.append(train(args, torch.device(world.device)))
            exchanges.append(counter.count)
        assert losses[1] == pytest.approx(losses[0], rel=1e-5 if world.device == "cpu" else 1e-2)
        assert exchanges[0] - exchanges[1] == 2 * 4  # Each step's header, rows, slots and results.


@only("gloo2")
@on_ranks
def test_another_run_a_diverged_one_or_a_full_disk_leaves_the_checkpoint_alone(world, tmp_path):
    train(arguments(world, tmp_path, "--steps 1"), torch.device("cpu"))
    for flags, cause in [
        ("--top-k 3", "was trained with --top-k 2"),
        (f"--text {example.__file__}", "was trained with --text"),
        ("--lr 1e4 --steps 3", "diverged at step 3"),
        ("--lr 1e4 --steps 2", "diverged at step 2"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            train(arguments(world, tmp_path, flags), torch.device("cpu"))
    # The disk is full only while saving. Making a mesh writes to the ranks' store, which earlier tests have grown.
    with (
        pytest.raises(SystemExit, match="cannot save .*step-2"),
        patch.object(example, "save", full_disk()(example.save)),
    ):
        train(arguments(world, tmp_path, "--steps 2"), torch.device("cpu"))
    assert [each.parent.name for each in tmp_path.glob("*/.metadata")] == ["step-1"]


def resume(world, folder, steps):
    args, device = arguments(world, folder, f"--steps {steps} --dtype float32 --expert-ranks 2"), torch.device("cpu")
    return train(args, device), one_process(args, device)


@only("gloo4")
def test_a_run_that_is_killed_under_torchrun_resumes_on_another_number_of_ranks(ranks, tmp_path):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launcher += " --local-addr 127.0.0.1"
    flags = [*TINY, "--out", tmp_path, "--dtype", "float32", "--save-every", "1"]
    command = [sys.executable, *launcher.split(), ROOT / "examples/train_parallel.py", *flags]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as run:
        watchdog = threading.Timer(PATIENCE, run.terminate)
        watchdog.start()
        first_lines = [run.stdout.readline() for _ in range(2)]
        run.terminate()  # torchrun passes the signal on, and the ranks die wherever they are.
        watchdog.cancel()
        run.communicate()
    saved = max(int(each.parent.name.removeprefix("step-")) for each in tmp_path.glob("*/.metadata"))
    (tmp_path / f"step-{saved + 1}").mkdir(exist_ok=True)  # As a save that was cut short leaves it.

    (losses, expected), *_ = ranks.run(resume, folder=tmp_path, steps=saved + 2)
    printed = [float(line.split()[3].rstrip(",")) for line in first_lines]
    assert printed == pytest.approx([expected[1], expected[2]], rel=1e-4)
    assert losses == pytest.approx({step: expected[step] for step in (saved + 1, saved + 2)}, rel=1e-4)
    assert [each.name for each in tmp_path.iterdir()] == [f"step-{saved + 2}"]


def test_bad_flags_are_named(capsys):
    for flags, ranks, cause in [
        ("", 0, "start it with torchrun"),
        ("--expert-ranks 3", 6, "must divide the 6 ranks and --experts 8"),
        ("--batch-size 6", 2, "multiple of 2 ranks times"),
        ("--text nowhere", 2, "not a file"),
        ("--width 50", 2, "multiple of 32"),
        ("--top-k 9", 2, "at most"),
        ("--lr nan", 2, "finite"),
        ("--out /dev/null/run", 2, "cannot be made"),
    ]:
        with pytest.raises(SystemExit):
            parse(flags.split(), ranks)
        assert cause in capsys.readouterr().err.splitlines()[-1]
