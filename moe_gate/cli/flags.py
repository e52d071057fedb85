"""The flags that describe a gate, and the types of the others."""

import argparse
import dataclasses
import os
from pathlib import Path

import torch

from moe_gate.presets import PRESETS, Preset
from moe_gate.rule import SCORES, Rule

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_DEFAULT_PRESET = "qwen3"


def add_gate_flags(parser: argparse.ArgumentParser) -> None:
    """Each flag is stored under its field's name in `Preset` or `Rule`, and is None unless given."""
    about = f"Give presets, or --experts and --top-k. Other flags override a preset. Default: {_DEFAULT_PRESET}."
    flag = parser.add_argument_group("the gate", about).add_argument
    switch = argparse.BooleanOptionalAction
    flag("--preset", nargs="+", choices=[*PRESETS, "all"], metavar="NAME", help="one or more of %(choices)s")
    flag("--dtype", choices=DTYPES, default="bfloat16", help="of the operands (default: bfloat16)")
    flag("--float32-weight", action="store_true", help="keep the gate's weight in float32 beside such tokens")
    flag("--hidden", dest="hidden_size", type=positive, metavar="N", help="hidden size")
    flag("--experts", type=positive, metavar="N", help="number of experts")
    flag("--top-k", type=positive, metavar="K", help="experts for each token")
    flag("--score", choices=SCORES, help="how logits become scores")
    flag("--renormalize", action=switch, help="make each token's weights sum to 1")
    flag("--scale", type=float, metavar="X", help="multiplies the weights")
    flag("--num-groups", type=positive, metavar="N", help="equal, contiguous groups of experts")
    flag("--top-groups", type=positive, metavar="N", help="choose only within this many groups")
    flag("--group-top", type=positive, metavar="N", help="rank a group by the sum of this many scores")
    flag("--softcap", type=float, metavar="X", help="limit logits to this magnitude with tanh")
    flag("--round-logits", action=switch, help="round logits to the operands' dtype")
    flag("--bias", action=switch, help="add a bias to the logits")
    flag("--selection-bias", action=switch, help="add a bias to the scores, for choosing only")


def chosen_gates(args: argparse.Namespace) -> dict[str, Preset]:
    """The gates that the flags describe, by name. A flag beside a preset overrides that field of it."""

    def given(kind: type) -> dict:
        flags = ((field.name, getattr(args, field.name, None)) for field in dataclasses.fields(kind))
        return {name: value for name, value in flags if value is not None}

    rule, rest = given(Rule), given(Preset)
    if rule and not args.preset:
        if args.experts is None or args.top_k is None:
            raise ValueError("a gate needs --preset, or both --experts and --top-k")
        gate = dataclasses.replace(Preset(PRESETS[_DEFAULT_PRESET].hidden_size, Rule(**rule)), **rest)
        return {f"{gate.hidden_size} x {gate.rule.experts}, top {gate.rule.top_k}": gate}

    names = args.preset or [_DEFAULT_PRESET]
    suffix = " (modified)" if rule or rest else ""
    return {
        name + suffix: dataclasses.replace(PRESETS[name], rule=dataclasses.replace(PRESETS[name].rule, **rule), **rest)
        for name in (PRESETS if "all" in names else names)
    }


def weight_dtype(args: argparse.Namespace) -> torch.dtype | None:
    """None for that of the tokens."""
    return torch.float32 if args.float32_weight else None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def output_file(text: str) -> Path:
    """Checked up front, so that a typo does not cost a whole run."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a writable folder")
    return path
