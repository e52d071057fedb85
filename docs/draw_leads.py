"""Draws the README's picture from the tables of performance.md, so that it shows no figure of its own.

python docs/draw_leads.py
"""

import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
TICKS = 0.8, 1, 1.5, 2, 3, 4, 6, 8


def table(after: str) -> list[dict[str, str]]:
    """The rows of the first table that follows the text `after`, with their cells by heading."""
    text = (DOCS / "performance.md").read_text(encoding="utf-8")
    lines = re.findall(r"(?:^\|.*\n)+", text[text.index(after) :], re.M)[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.replace(",", "").split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def bracketed(after: str) -> list[float]:
    """The peer's time over ours, for each cell of the form `ours (peer)`."""
    pairs = (re.fullmatch(r"([\d.]+) \(([\d.]+)\)", cell) for row in table(after) for cell in row.values())
    return [float(pair[2]) / float(pair[1]) for pair in pairs if pair]


def leads() -> dict[tuple[str, str], list[float]]:
    """For each kind of work and its peer."""
    training = [float(row["its time over ours"]) for row in table("### Training against SonicMoE")]
    backward = table("### Attention backward")
    dense, packed = ([float(row["peer"]) for row in backward if word in row["work"]] for word in (" x ", "segments"))
    return {
        ("router behind a norm", "SGLang"): bracketed("### In a model"),
        ("router with a float32 weight", "SGLang"): bracketed("### A float32 weight"),
        ("layer, forward", "SGLang, OpenAI, on an H200"): bracketed("### Forward in a CUDA graph"),
        ("quantised layer, forward", "the fastest peer, on an H200"): bracketed("### Quantised experts"),
        ("layer, forward and backward", "SonicMoE"): training,
        ("attention, forward", "cuDNN"): [float(row["cuDNN"]) for row in table("### Attention forward")],
        ("attention, backward", "cuDNN"): dense,
        ("packed attention, backward", "varlen_attn"): packed,
    }


def draw(path: Path) -> None:
    figure = Figure(figsize=(9.5, 4.3), dpi=130, layout="constrained")
    panel = figure.add_subplot(xscale="log", title="How many times as long the peer takes, on an H100 unless noted")
    for line, ((work, peer), cells) in enumerate(leads().items()):
        mean = statistics.geometric_mean(cells)
        panel.barh(line, mean - 1, left=1, height=0.6, color="#a9cdea", label="geometric mean")
        panel.plot(cells, [line] * len(cells), "o", color="#14507f", markersize=3.5, alpha=0.55, label="one shape")
        beside: dict[str, Any] = {"transform": panel.get_yaxis_transform(), "verticalalignment": "center"}
        panel.text(-0.01, line, work, horizontalalignment="right", **beside)
        panel.text(1.01, line, f"{mean:.2f}x", fontweight="bold", **beside)
        panel.text(1.15, line, peer, **beside)
    handles, names = panel.get_legend_handles_labels()
    entries = dict(zip(names, handles, strict=True))
    panel.legend(entries.values(), entries, loc="center right", frameon=False)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    panel.set_yticks([])
    panel.minorticks_off()
    panel.invert_yaxis()
    panel.spines[["top", "left", "right"]].set_visible(False)
    figure.savefig(path, bbox_inches="tight")


if __name__ == "__main__":
    draw(DOCS / "leads.png")
