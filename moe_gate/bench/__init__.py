"""Times the router, the layer and attention beside the code that they replace. `moe-gate bench` is the front end."""

from moe_gate.bench.attention import (
    make_attention_table,
    measure_attention,
    measure_attention_backward,
    write_attention_json,
)
from moe_gate.bench.layer import describe_layer_method, make_layer_table, measure_layer, write_layer_json
from moe_gate.bench.report import Row, check_plot, draw_plot, make_table, write_json
from moe_gate.bench.sweep import Method, sweep

__all__ = [
    "Method",
    "Row",
    "check_plot",
    "describe_layer_method",
    "draw_plot",
    "make_attention_table",
    "make_layer_table",
    "make_table",
    "measure_attention",
    "measure_attention_backward",
    "measure_layer",
    "sweep",
    "write_attention_json",
    "write_json",
    "write_layer_json",
]
