"""Times many tactics of the Hopper kernel in each case, for `check.py`. Needs a Hopper GPU.

python -m benchmarks.cost_model.sweep -o timings.json
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.cost_model import timings
from benchmarks.cost_model.cases import FITTED, HELD_OUT, Calls, Case
from cudnn_srelu import engine_config
from cudnn_srelu.cli.output import ProgressBars
from cudnn_srelu.engines.hopper.model import microseconds, ranked_tactics
from cudnn_srelu.engines.hopper.tactics import Tactic
from cudnn_srelu.measure.machine import local_device, versions
from cudnn_srelu.measure.progress import Progress, describe_failure
from cudnn_srelu.measure.workers import warm_caches
from cudnn_srelu.problem import Device, Problem, describe_device

Tactics = tuple[Tactic, ...]  # one for each GEMM of a case

_MICROSECONDS_IN_A_GRAPH = 600
_ROUNDS = 4
_LEADING, _MOST_OTHERS = 3, 11  # tactics for each GEMM
_TOLERANCE = 0.15  # of the result's norm. It takes in rounding to FP8, so it finds only gross faults.


@contextlib.contextmanager
def pinning(problems: Sequence[Problem], tactics: Tactics) -> Iterator[None]:
    rules = [
        {"match": {"k": problem.k}, "engine": "hopper", "knobs": tactic._asdict()}
        for problem, tactic in zip(problems, tactics, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pins.yaml")
        path.write_text(json.dumps({"version": 1, "rules": rules}))
        with engine_config(path):
            yield


def capture(calls: Calls, pool: object) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def replay_in_turn(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """Returns each graph's median microseconds. Rounds run there and back, so that a falling clock favours none."""
    forwards = list(range(len(graphs)))
    order = forwards[::-1] + (forwards + forwards[::-1]) * (_ROUNDS // 2)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    events[0].record()
    for index, event in zip(order, events[1:], strict=True):
        graphs[index].replay()
        event.record()
    events[-1].synchronize()
    times: list[list[float]] = [[] for _ in graphs]
    for index, (start, end) in zip(order, itertools.pairwise(events), strict=True):
        times[index].append(1e3 * start.elapsed_time(end))
    return [statistics.median(each[1:]) for each in times]


@torch.no_grad()
def time_trials(case: Case, trials: Sequence[Tactics], guess: float, device: torch.device) -> list[list[float] | str]:
    """Returns each trial's microseconds under each routing, or why it failed. `guess` is the rough time of a call.

    Every trial makes as many calls, on the same memory. Its result must agree with the first trial's.
    """
    problems, pool = case.problems(), torch.cuda.graph_pool_handle()
    repeated = [calls * math.ceil(_MICROSECONDS_IN_A_GRAPH / guess / len(calls)) for calls in case.calls(device)]
    graphs, failures, expected = [], {}, None
    for index, tactics in enumerate(trials):
        try:
            with pinning(problems, tactics):
                result = repeated[0][0]().float()
                expected = result if expected is None else expected
                if not (error := ((result - expected).norm() / expected.norm()).item()) < _TOLERANCE:
                    raise ArithmeticError(f"the result is off by {error:.2f} of its norm")
                graphs += [capture(calls, pool) for calls in repeated]
        except Exception as failure:
            failures[index] = describe_failure(failure)
    times = iter(replay_in_turn(graphs))
    return [failures.get(index) or [next(times) / len(calls) for calls in repeated] for index in range(len(trials))]


def distinct_tactics(problem: Problem, device: Device) -> list[Tactic]:
    """Returns the model's ranking, in which values of `splits` that cut the tiles alike are one tactic."""
    distinct: dict[object, Tactic] = {}
    for tactic in ranked_tactics(problem, device):
        distinct.setdefault((tactic._replace(splits=1), microseconds(problem, device, tactic)), tactic)
    return list(distinct.values())


def kernel_of(problem: Problem, tactic: Tactic) -> tuple[object, ...]:
    """Returns what mostly decides which binary a GEMM needs."""
    formats = problem.a.element, problem.b.element, problem.sfb and problem.sfb.element, problem.d.element
    epilogue = problem.activation, problem.backward, problem.chained, problem.n % 64 != 0
    return *formats, *epilogue, problem.grouping, problem.k % tactic.chunk != 0, *tactic[:-1], tactic.splits > 1


def list_trials(cases: Sequence[Case], device: Device) -> dict[Case, list[Tactics]]:
    """Returns, for each case, the model's choice first, and then that choice with one GEMM's tactic changed.

    Compiling takes far longer than timing. So past the leading tactics, only those are timed that need no new binary.
    """
    rankings = {problem: distinct_tactics(problem, device) for case in cases for problem in case.problems()}
    compiled = {kernel_of(problem, tactic) for problem, ranked in rankings.items() for tactic in ranked[:_LEADING]}

    def trials_of(problems: Sequence[Problem]) -> list[Tactics]:
        chosen = tuple(rankings[problem][0] for problem in problems)
        trials = [chosen]
        for gemm, problem in enumerate(problems):
            others = [tactic for tactic in rankings[problem][1:] if kernel_of(problem, tactic) in compiled]
            trials += [(*chosen[:gemm], tactic, *chosen[gemm + 1 :]) for tactic in others[:_MOST_OTHERS]]
        return trials

    return {case: trials_of(case.problems()) for case in cases}


@torch.no_grad()
def compile_trials(case: Case, trials: Sequence[Tactics]) -> None:
    problems, call = case.problems(), case.call_for_compiling(local_device())
    for tactics in trials:
        with pinning(problems, tactics):
            call()


def time_case(case: Case, trials: Sequence[Tactics], progress: Progress) -> timings.Timing:
    device, chosen = local_device(), trials[0]
    guess = sum(map(microseconds, case.problems(), itertools.repeat(describe_device(device)), chosen))
    times = time_trials(case, trials, guess, device)
    if isinstance(baseline := times[0], str):
        raise RuntimeError(f"the model's own choice for {case} failed: {baseline}")
    ratios = [{tactic: [1.0] * len(baseline)} for tactic in chosen]
    for tactics, time in zip(trials[1:], times[1:], strict=True):
        (gemm,) = (index for index, tactic in enumerate(tactics) if tactic != chosen[index])
        if isinstance(time, str):
            progress.warn(f"{case}: {tactics[gemm]} failed: {time}")
        else:
            ratios[gemm][tactics[gemm]] = [each / base for each, base in zip(time, baseline, strict=True)]
    return timings.Timing(chosen, baseline, ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, required=True, help="written anew after every case")
    parser.add_argument("--only", default="", metavar="TEXT", help="just the cases whose names hold this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    args = parser.parse_args()
    if (device := describe_device(local_device())).arch != 90:
        raise SystemExit("error: this needs a Hopper GPU")

    trials = list_trials([case for case in FITTED + HELD_OUT if args.only in str(case)], device)
    sweep = timings.Sweep(device, versions(), {})
    with ProgressBars() as progress, torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        warm_caches([functools.partial(compile_trials, *each) for each in trials.items()], args.jobs, progress)
        for case in progress.over(list(trials), str):
            sweep.cases[str(case)] = time_case(case, trials[case], progress)
            timings.write(sweep, args.output)
            torch.cuda.empty_cache()  # the graphs' pool


if __name__ == "__main__":
    main()
