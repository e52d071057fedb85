"""Fits the constants of the router's cost model to timings of its schedules."""

from collections.abc import Sequence

import numpy as np
from time_schedules import Race

from moe_gate.cuda.router.cost import FITTED, Constants, microseconds
from moe_gate.cuda.router.options import Option, Unfused
from moe_gate.cuda.router.schedule import may_choose_unfused

_SHARED_ERROR = 0.3  # An error that all of a problem's options share changes no choice, so it counts for less.
_CHOICE = 6.0  # What a wrong choice counts for, beside a wrong time.
_BEHIND_CUBLAS = 6.0  # And a choice that loses to cuBLAS, besides.
_DOUBT = 0.015  # Estimates this close are about as likely to be chosen.
_INERTIA = 0.03  # Holds a constant that the timings say little about near its start.
_NUDGE = 1e-4
_DAMPINGS = 4.0 ** np.arange(-3, 8)


def fit(races: Sequence[Race], start: Constants = FITTED, rounds: int = 20) -> Constants:
    """Levenberg-Marquardt on the logarithms of the constants, which keeps them positive.

    The model is plain arithmetic on its constants, so one pass takes a whole batch of them: all the nudged ones for the
    slopes, or the steps of every damping.
    """
    logs = origin = np.log(start)
    identity = np.eye(len(start))

    def residuals(batch: np.ndarray) -> np.ndarray:
        errors = [_errors(race, Constants(*np.exp(batch.T))) for race in races]
        return np.concatenate([*errors, _INERTIA * (batch - origin).T])

    for _ in range(rounds):
        nudged = residuals(np.vstack([logs, logs + _NUDGE * identity]))
        errors, slopes = nudged[:, 0], (nudged[:, 1:] - nudged[:, :1]) / _NUDGE
        steps = [np.linalg.solve(slopes.T @ slopes + each * identity, slopes.T @ errors) for each in _DAMPINGS]
        trials = np.vstack([logs, logs - np.clip(steps, -1, 1)])
        logs = trials[np.square(residuals(trials)).sum(0).argmin()]
    return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))


def losses(race: Race, constants: Constants) -> tuple[float, float]:
    """The time of the option that the model prefers, over that of the fastest and over cuBLAS's."""
    chosen = race.times[min(_choices(race), key=lambda each: microseconds(each, race.problem, race.card, constants))]
    return chosen / min(race.times.values()), chosen / race.times[Unfused()]


def _choices(race: Race) -> list[Option]:
    return [option for option in race.times if option != Unfused() or may_choose_unfused(race.problem)]


def _errors(race: Race, batch: Constants) -> np.ndarray:
    """`[errors, batch]`: of the logarithm of each time, and of the choice. Slow options count for less."""
    times = np.array([[race.times[option]] for option in _choices(race)])
    estimates = np.array([microseconds(option, race.problem, race.card, batch) for option in _choices(race)])
    weights, wrong = (times.min() / times) ** 2, np.log(estimates / times)
    shared = (1 - _SHARED_ERROR) * (weights * wrong).sum(0) / weights.sum()
    odds = (estimates.min(0) / estimates) ** (1 / _DOUBT)
    regrets = _CHOICE * (1 - times.min() / times) + _BEHIND_CUBLAS * (1 - race.times[Unfused()] / times).clip(0)
    return np.vstack([weights * (wrong - shared), (odds * regrets).sum(0) / odds.sum(0)])
