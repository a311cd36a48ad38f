"""Fits the cost model's constants to a sweep, starting from the shipped ones, and prints them. Needs no GPU.

python -m benchmarks.cost_model.fit

The model is there to choose, so the fit minimizes what its choices lose as well as the error of its times. It never
reads a held-out case.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cost_model import timings
from benchmarks.cost_model.cases import FITTED, Case
from benchmarks.cost_model.check import Ratios, judge_all, ratios_of, summary
from benchmarks.cost_model.sweep import distinct_tactics
from cudnn_srelu.engines.hopper.costs import COSTS, Costs
from cudnn_srelu.engines.hopper.model import handicap, microseconds
from cudnn_srelu.engines.hopper.tactics import Tactic
from cudnn_srelu.problem import Device, Problem

_CONTENDERS = 1.12  # times the best prediction: slower tactics are left out unless they were timed
_UNTIMED = 1.025  # the least ratio that is assumed for a tactic that was not timed
_SOFTNESS = 0.002  # A tactic that is predicted to be so much slower is e times less likely to be chosen.

_CHANGING = 0.01  # the price of leaving the incumbent, since so small a gain may be noise
_TOLERATED_SLOWDOWN, _SLOWDOWN_WEIGHT = 0.01, 10.0  # against the incumbent
_FORBIDDEN_SLOWDOWN = 0.03  # A timed tactic that is so much slower has the price of a case that takes twice as long.
_TOLERATED_LOSS, _LARGE_LOSS_WEIGHT = 0.03, 3.0  # against the best
_RATIO_WEIGHT, _TIME_WEIGHT = 3.0, 0.1  # of the squared errors, which keep the constants in their units

_POPULATION, _FIRST_SPREAD, _ADAPTATION = 192, 0.05, 0.25


class Gemm(NamedTuple):
    """The contenders for one GEMM of a case, the incumbent first. Each array has a number for each."""

    problem: Problem
    tactics: list[Tactic]
    ratios: np.ndarray
    weights: np.ndarray  # of the errors in those
    prices: np.ndarray  # of choosing it


def contenders(problem: Problem, device: Device, incumbent: Tactic, timed: Ratios) -> Gemm:
    def assumed(tactic: Tactic) -> list[float]:
        """An untimed tactic is taken to be no faster than its tile was with other splits."""
        siblings = [max(ratios) for each, ratios in timed.items() if each[:-1] == tactic[:-1]]
        return [max(_UNTIMED, min(siblings, default=0))]

    times = {each: microseconds(problem, device, each) for each in distinct_tactics(problem, device)}
    limit = _CONTENDERS * min(times.values())
    untimed = [each for each in times if times[each] < limit and not ratios_of(problem, device, each, timed)]
    tactics = list(dict.fromkeys([incumbent, *timed, *untimed]))
    routings = [timed.get(each) or assumed(each) for each in tactics]
    ratios, worst = np.array([(statistics.fmean(each), max(each)) for each in routings]).T
    losses = ratios - ratios.min()
    prices = losses + _LARGE_LOSS_WEIGHT * np.maximum(losses - _TOLERATED_LOSS, 0)
    prices[1:] += _CHANGING + _SLOWDOWN_WEIGHT * np.maximum(worst[1:] - 1 - _TOLERATED_SLOWDOWN, 0)
    was_timed = np.array([each in timed for each in tactics])
    prices += was_timed * (worst > 1 + _FORBIDDEN_SLOWDOWN)
    weights = was_timed / len(timed) / (1 + 10 * losses) ** 2
    return Gemm(problem, tactics, ratios, weights, prices)


def penalty(gemms: Sequence[Gemm], measured: float, device: Device, costs: Costs) -> np.ndarray:
    """Returns what a case that took `measured` microseconds holds against each of the candidates in `costs`."""
    total = predicted = np.zeros(np.shape(costs[0]))
    for problem, tactics, ratios, weights, prices in gemms:
        times = np.array([microseconds(problem, device, each, costs) for each in tactics]).T
        ranks = times * [handicap(each) for each in tactics]
        odds = np.exp((1 - ranks / ranks.min(axis=1, keepdims=True)) / _SOFTNESS)
        errors = 1 + (times - times[:, :1]) / measured - ratios
        total = total + odds @ prices / odds.sum(axis=1) + _RATIO_WEIGHT * errors**2 @ weights
        predicted = predicted + times[:, 0]
    if gemms[0].problem.grouping != "dense":  # The measured time takes in routing, which the model does not predict.
        return total
    return total + _TIME_WEIGHT * np.log(predicted / measured) ** 2


def minimize(objective: Callable[[np.ndarray], np.ndarray], size: int, generations: int) -> np.ndarray:
    """Searches from zero by an evolution strategy that adapts its covariance. Choices leave no useful gradient."""
    random, mean, covariance = np.random.default_rng(0), np.zeros(size), _FIRST_SPREAD**2 * np.eye(size)
    weights = np.log(_POPULATION // 4 + 0.5) - np.log(np.arange(_POPULATION // 4) + 1)
    weights /= weights.sum()
    for _ in range(generations):
        steps = random.standard_normal((_POPULATION, size)) @ np.linalg.cholesky(covariance).T
        best = steps[np.argsort(objective(mean + steps))[: len(weights)]]
        mean += weights @ best
        covariance += _ADAPTATION * ((best.T * weights) @ best - covariance)
    return mean


def fit(cases: Sequence[Case], sweep: timings.Sweep, generations: int, inertia: float, start: Costs = COSTS) -> Costs:
    """`inertia` weighs the constants' squared moves, so that one that the sweep says little about stays put."""
    measured = []
    for case in cases:
        if timing := sweep.cases.get(str(case)):
            gemms = zip(case.problems(), timing.incumbent, timing.ratios, strict=True)
            rivals = [contenders(problem, sweep.device, incumbent, timed) for problem, incumbent, timed in gemms]
            measured.append((rivals, statistics.fmean(timing.microseconds)))

    def objective(logs: np.ndarray) -> np.ndarray:
        costs = Costs(*(start * np.exp(logs)).T.copy())
        penalties = [penalty(gemms, time, sweep.device, costs) for gemms, time in measured]
        return np.mean(penalties, axis=0) + inertia * np.mean(logs**2, axis=1)

    return Costs(*(float(f"{each:.3g}") for each in start * np.exp(minimize(objective, len(start), generations))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=Path, nargs="?", default=timings.COMMITTED)
    parser.add_argument("--generations", type=int, default=60)
    parser.add_argument("--inertia", type=float, default=0.001, help="the price of moving the constants")
    args = parser.parse_args()
    sweep = timings.read(args.timings)
    costs = fit(FITTED, sweep, args.generations, args.inertia)
    print(costs)
    print(summary(judge_all(FITTED, sweep, costs)))


if __name__ == "__main__":
    main()
