"""Times the router beside the PyTorch code that it replaces. `moe-gate bench` is its front end."""

from moe_gate.bench.report import Row, check_plot, draw_plot, make_table, write_json
from moe_gate.bench.sweep import Method, sweep

__all__ = ["Method", "Row", "check_plot", "draw_plot", "make_table", "sweep", "write_json"]
