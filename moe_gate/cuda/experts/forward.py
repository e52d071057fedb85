"""The forward pass of `apply_experts` on Hopper: on the decode kernels where they serve, or on the grouped GEMMs."""

from torch import Tensor

from moe_gate.cuda.experts import adapted, decode
from moe_gate.cuda.experts.grouped import GroupedLaunches
from moe_gate.cuda.experts.launches import Launches
from moe_gate.cuda.experts.operands import Factors, Operands, Saved, Settings, allocate_saved, readable_operands
from moe_gate.cuda.green import usable_sms
from moe_gate.launch_cache import LaunchCache, signature_of

_launches: LaunchCache[Launches] = LaunchCache()


def launches_for(operands: Operands, settings: Settings, save: bool) -> Launches:
    """For operands that are readable."""
    sms = usable_sms(operands.x.get_device())
    signature = signature_of(operands, settings, save, sms)
    if (launches := _launches.get(signature)) is None:
        stages = None if save else decode.choose_stages(operands, settings, sms)
        launches = (
            decode.DecodeLaunches(operands, settings, sms, stages)
            if stages
            else GroupedLaunches(operands, settings, sms)
        )
        _launches.add(signature, launches)
    return launches


def run(operands: Operands, factors: Factors, settings: Settings, save: bool) -> tuple[Tensor, Saved]:
    saved = allocate_saved(operands, factors, settings, save)
    if not settings.rows:
        return operands.x.new_zeros(operands.x.shape), Saved._make(
            None if each is None else each.zero_() for each in saved
        )
    wanted = saved if save else None
    if saved.narrow is not None:
        return adapted.run(readable_operands(operands, settings), factors, settings, wanted), saved
    # Only readable operands have a signature in the cache, so a repeated call need not look at their layouts.
    known = _launches.get(signature_of(operands, settings, save, usable_sms(operands.x.get_device())))
    if known is None or (y := known.try_call(operands, None, wanted)) is None:
        operands = readable_operands(operands, settings)
        y = launches_for(operands, settings, save).call(operands, wanted)
    return y, saved
