"""`route` and `select`."""

from moe_gate.ops.router.verbs import route, route_by_rule, select

__all__ = ["route", "route_by_rule", "select"]
