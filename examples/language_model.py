"""The byte-level mixture-of-experts language model of the training examples, its text, and their common flags."""

import argparse
import math
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import moe_gate

HEAD_SIZE = 32
BLOCK_SIZE = 64
WARMUP_STEPS = 30
BALANCE_COEFF = 1e-2
BIAS_RATES = {"loss-free": 2e-3, "quantile": 1.0}
DIVERGED_LOSS = 2 * math.log(256)  # Twice that of a blind guess.
EXPERT_ATTENTION = {"mixture": moe_gate.MixtureOfAttention, "routed": moe_gate.RoutedAttention}


def make_gate(args: argparse.Namespace) -> moe_gate.TopKGate:
    return moe_gate.TopKGate(
        args.width,
        args.experts,
        args.top_k,
        renormalize=args.top_k > 1,
        selection_bias=args.balancing in BIAS_RATES,
        balancing="quantile" if args.balancing == "quantile" else "sign",
        balance_coeff=BALANCE_COEFF if args.balancing == "auxiliary" else 0.0,
        backend=args.backend,
    )


class DenseAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(x), "b t (three h d) -> three b h t d", three=3, d=HEAD_SIZE)
        return self.out(rearrange(F.scaled_dot_product_attention(q, k, v, is_causal=True), "b h t d -> b t (h d)"))


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace, expert_group: DeviceMesh | None) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(args.width), nn.RMSNorm(args.width)
        self.attention: nn.Module
        if args.attention == "dense":
            self.attention = DenseAttention(args.width)
        elif args.attention == "blocks":
            self.attention = moe_gate.MixtureOfBlockAttention(
                args.width, args.width // HEAD_SIZE, HEAD_SIZE, args.top_k, block_size=BLOCK_SIZE, backend=args.backend
            )
        else:
            heads = max(1, args.width // HEAD_SIZE // args.top_k)  # A token has as many in all as in the dense block.
            self.attention = EXPERT_ATTENTION[args.attention](make_gate(args), heads, HEAD_SIZE)
        self.moe = moe_gate.MoE(make_gate(args), intermediate_size=args.width, expert_group=expert_group)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, args: argparse.Namespace, expert_group: DeviceMesh | None = None, autocast: bool = True) -> None:
        super().__init__()
        self.autocast = autocast
        self.embedding = nn.Embedding(256, args.width)
        self.positions = nn.Parameter(torch.empty(args.context, args.width))
        self.reset_parameters()
        self.blocks = nn.Sequential(*(Block(args, expert_group) for _ in range(args.layers)))
        self.head = nn.Sequential(nn.RMSNorm(args.width), nn.Linear(args.width, 256))

    def reset_parameters(self) -> None:
        """Of the two embeddings. Every other module draws its own."""
        nn.init.normal_(self.embedding.weight, std=0.1)
        nn.init.normal_(self.positions, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each of `[batch, context + 1]` bytes from those before it."""
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast and text.is_cuda):
            logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def read_text(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The bytes to train on, and the last twentieth to validate on."""
    files = [args.text] if args.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text, least = bytearray().join(file.read_bytes() for file in files), 20 * (args.context + 1)
    if len(text) < least:
        raise SystemExit(f"the text has {len(text)} bytes, but --context {args.context} needs at least {least}")
    data, held_out = torch.frombuffer(text, dtype=torch.uint8), len(text) // 20
    return data[:-held_out], data[-held_out:]


def draw_batch(text: Tensor, args: argparse.Namespace, number: int, device: torch.device) -> Tensor:
    """A batch depends only on the seed and its number, so a resumed run sees what an unbroken one would."""
    windows = text.unfold(0, args.context + 1, 1)
    generator = torch.Generator().manual_seed(args.seed * 1_000_003 + number)
    batch = windows[torch.randint(len(windows), (args.batch_size,), generator=generator)]
    return batch.to(device, non_blocking=True).long()


def learning_rate(args: argparse.Namespace, step: int) -> float:
    return args.lr * min(step / WARMUP_STEPS, (WARMUP_STEPS / step) ** 0.25)


@torch.no_grad()
def evaluate(model: nn.Module, batches: list[Tensor]) -> Tensor:
    """The mean loss, with no effect on the gates' counts."""
    model.eval()
    loss = torch.stack([model(batch) for batch in batches]).mean()
    model.train()
    return loss


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    flag = parser.add_argument
    flag("--text", type=Path, help="a file to learn, in place of Python's standard library")
    flag("--backend", choices=["auto", "cutlass", "torch"], default="auto", help="of the gates and the layers")
    flag("--steps", type=positive, default=600, help="in all, those before a resume included")
    flag("--context", type=positive, default=64, help="bytes in a sequence")
    flag("--layers", type=positive, default=3, help="blocks of attention and experts")
    flag("--width", type=positive, default=128, help=f"hidden and intermediate size, a multiple of {HEAD_SIZE}")
    flag("--experts", type=positive, default=8, help="in each layer")
    flag("--top-k", type=positive, default=2, help="experts for each byte")
    flag("--lr", type=float, default=4e-3, help="the peak learning rate")
    flag("--seed", type=int, default=0, help="of the weights and the batches")
    return parser


def check_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Those of `make_parser`."""
    if args.text and not args.text.is_file():
        parser.error(f"--text {args.text} is not a file")
    if args.width % HEAD_SIZE:
        parser.error(f"--width {args.width} must be a multiple of {HEAD_SIZE}")
    if args.top_k > args.experts:
        parser.error(f"--top-k {args.top_k} must be at most --experts {args.experts}")
    if not 0 <= args.lr < math.inf:
        parser.error(f"--lr {args.lr} must be a finite number of at least 0")
