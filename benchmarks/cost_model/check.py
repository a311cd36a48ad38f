"""Judges the cost model's choices by a sweep's timings, with no GPU.

python -m benchmarks.cost_model.check
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.cost_model import timings
from benchmarks.cost_model.cases import GROUPS, Case
from cudnn_srelu.engines.hopper.costs import COSTS, Costs
from cudnn_srelu.engines.hopper.model import microseconds, ranked_tactics
from cudnn_srelu.engines.hopper.tactics import Tactic
from cudnn_srelu.problem import Device, Problem

Ratios = dict[Tactic, list[float]]


class Verdict(NamedTuple):
    """How a case fares on the model's choices. The changes that each GEMM makes to its time are taken to add up."""

    case: Case
    loss: float  # to the best tactics that were timed, on the mean of the routings
    change: float  # from the incumbent's time, under the routing that suffers most
    is_timed: bool  # if not, the model's best choice among the timed tactics stands in


def ratios_of(problem: Problem, device: Device, tactic: Tactic, timed: Ratios) -> list[float] | None:
    """Returns a tactic's timings, or those of one that cuts the tiles just as it does with another `splits`."""
    if tactic in timed:
        return timed[tactic]
    alike = (each for each in timed if each[:-1] == tactic[:-1] and min(each.splits, tactic.splits) > 1)
    time = microseconds(problem, device, tactic)
    return next((timed[each] for each in alike if microseconds(problem, device, each) == time), None)


def judge(case: Case, sweep: timings.Sweep, costs: Costs = COSTS) -> Verdict:
    chosen, best, is_timed = [], 1.0, True
    for problem, timed in zip(case.problems(), sweep.cases[str(case)].ratios, strict=True):
        ranked = (
            ratios_of(problem, sweep.device, each, timed) for each in ranked_tactics(problem, sweep.device, None, costs)
        )
        rank, ratios = next((rank, ratios) for rank, ratios in enumerate(ranked) if ratios)
        chosen.append(ratios)
        best += min(map(statistics.fmean, timed.values())) - 1
        is_timed &= rank == 0
    changes = [sum(ratio - 1 for ratio in routing) for routing in zip(*chosen, strict=True)]
    return Verdict(case, (1 + statistics.fmean(changes)) / best - 1, max(changes), is_timed)


def judge_all(cases: Sequence[Case], sweep: timings.Sweep, costs: Costs = COSTS) -> list[Verdict]:
    return [judge(case, sweep, costs) for case in cases if str(case) in sweep.cases]


def summary(verdicts: Sequence[Verdict]) -> str:
    _, losses, changes, timed = zip(*verdicts, strict=True)
    return (
        f"{len(verdicts)} cases, {timed.count(False)} with a first choice that was not timed. "
        f"Loss to the best: {statistics.fmean(losses):.1%} on average, {max(losses):.1%} at worst. "
        f"Against the incumbent: {statistics.fmean(changes):+.1%} on average, {max(changes):+.1%} at worst."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=Path, nargs="?", default=timings.COMMITTED)
    sweep = timings.read(parser.parse_args().timings)
    for name, cases in GROUPS.items():
        if verdicts := judge_all(cases, sweep):
            for case, loss, change, is_timed in verdicts:
                print(f"{loss:6.1%} {change:+6.1%}  {case}{'' if is_timed else ' (its first choice was not timed)'}")
            print(f"{name}: {summary(verdicts)}")


if __name__ == "__main__":
    main()
