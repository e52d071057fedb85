"""What runs on the experts' rows, between `dispatch` and `combine`."""

from moe_gate.reference.experts.activation import NAMED, Activation, as_activation
from moe_gate.reference.experts.definition import add_bias, linear, quantized_linear, swiglu, weight_gradient, zero_tail
