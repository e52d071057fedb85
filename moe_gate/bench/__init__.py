"""Times the router and the layer beside the code that they replace. `moe-gate bench` is the front end."""

from moe_gate.bench.layer import make_layer_table, measure_layer, write_layer_json
from moe_gate.bench.report import Row, check_plot, draw_plot, make_table, write_json
from moe_gate.bench.sweep import Method, sweep

__all__ = [
    "Method",
    "Row",
    "check_plot",
    "draw_plot",
    "make_layer_table",
    "make_table",
    "measure_layer",
    "sweep",
    "write_json",
    "write_layer_json",
]
