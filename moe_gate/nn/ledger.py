"""The name under which pickles of version 0.1.0 look for `Accumulators`. `Router.__setstate__` does the rest."""

from moe_gate.nn.accumulators import Accumulators

Ledger = Accumulators
