"""Times tactics of the Hopper kernel in each case, for `fit.py` and `check.py`. Needs a Hopper GPU.

python -m benchmarks.cost_model.sweep -o timings.json

It times the tactics of an earlier sweep again, against the same incumbents, and adds the model's leading ones, and
its best for each method.
"""

import argparse
import contextlib
import functools
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.cost_model import timings
from benchmarks.cost_model.cases import GROUPS, Case, intercepted
from cudnn_srelu.dispatch.entry import Call
from cudnn_srelu.engines import Plan, hopper
from cudnn_srelu.engines.hopper.model import microseconds, ranked_tactics
from cudnn_srelu.engines.hopper.tactics import Tactic
from cudnn_srelu.engines.knobs import join_stages
from cudnn_srelu.jit import compile_queue
from cudnn_srelu.measure.machine import local_device, versions
from cudnn_srelu.measure.progress import describe_failure
from cudnn_srelu.measure.workers import device_is_sound
from cudnn_srelu.problem import Device, LayerProblem, Problem, describe_device

Tactics = tuple[Tactic, ...]  # one for each GEMM of a case
Trials = dict[Case, list[Tactics]]  # the incumbents first, and then those with one GEMM's tactic changed

_MICROSECONDS_IN_A_GRAPH = 600
_ROUNDS = 11
_TOLERANCE = 0.15  # of the result's norm. It takes in rounding to FP8, so it finds only gross faults.


def distinct_tactics(problem: Problem, device: Device) -> list[Tactic]:
    """Returns the model's ranking, in which values of `splits` that cut the tiles alike are one tactic."""
    distinct: dict[object, Tactic] = {}
    for tactic in ranked_tactics(problem, device):
        distinct.setdefault((tactic._replace(splits=1), microseconds(problem, device, tactic)), tactic)
    return list(distinct.values())


def list_trials(cases: Sequence[Case], device: Device, earlier: dict[str, timings.Timing], leading: int) -> Trials:
    """Lists the earlier sweep's trials in its order, and then new cases, whose incumbent is the model's choice."""

    def trials_of(case: Case) -> list[Tactics]:
        known = earlier.get(str(case))
        rivals = [list(each) for each in known.ratios] if known else [[] for _ in case.problems()]
        if leading or not known:
            for tactics, problem in zip(rivals, case.problems(), strict=True):
                ranked = distinct_tactics(problem, device)
                tactics += ranked[: leading or 1]
                # Without each method's best, the fit could never learn that it underrates one.
                tactics += {each.method: each for each in reversed(ranked) if leading}.values()
        first = known.incumbent if known else tuple(each[0] for each in rivals)
        others = [(*first[:gemm], each, *first[gemm + 1 :]) for gemm, tactics in enumerate(rivals) for each in tactics]
        return list(dict.fromkeys([first, *others]))

    places = {name: place for place, name in enumerate(earlier)}
    return {case: trials_of(case) for case in sorted(cases, key=lambda case: places.get(str(case), len(places)))}


def build(task: Any, device: Device, tactics: Tactics) -> Plan:
    """Builds a plan without the planner, which would take several times as long under a pin."""
    knobs = [tactic._asdict() for tactic in tactics]
    return hopper.build(task, device, join_stages(knobs) if isinstance(task, LayerProblem) else knobs[0])


def compile_trials(trials: Trials, device: Device) -> None:
    """Fills Triton's disk cache on all cores. A kernel that overflows shared memory is replaced in the second round."""
    tasks = {case: case.task() for case in trials}
    with compile_queue.postponing() as queue:
        for _ in range(2):
            for case, task in tasks.items():
                for tactics in trials[case]:
                    with contextlib.suppress(Exception):  # A real fault is reported when the trial is timed.
                        build(task, replace(device, index=None), tactics)
            print(f"compiling {len(queue.waiting)} kernels", file=sys.stderr)
            list(queue.drain())


def capture(launches: Sequence[Callable[[], None]], pool: Any) -> torch.cuda.CUDAGraph:
    """One of torch's kernels comes before each call, as in a model. Our own would hide the start of the next."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    try:
        for launch in launches:
            torch.ones(1, device="cuda")
            launch()
    finally:
        graph.capture_end()
    return graph


def replay_in_turn(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """Returns each graph's median microseconds. Each round is shuffled, so that a swinging clock favours none."""
    shuffled = functools.partial(random.Random(0).sample, range(len(graphs)), len(graphs))
    order = [index for _ in range(1 + _ROUNDS) for index in shuffled()]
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


def time_plans(plans: dict[Tactics, Plan], calls: list[list[Call]], guess: float) -> dict[Tactics, list[float]]:
    """Returns each plan's microseconds under each routing. `guess` is the rough time of a call.

    Every plan makes as many calls, on the same memory. One whose result differs from the first plan's is left out.
    """
    first, device = calls[0][0], local_device()
    validated = first.validate()
    shape = validated.shape
    outputs = {
        name: torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        for name, (sizes, strides, dtype) in validated.outputs(shape).items()
    }
    result = next(outputs[name] for name in ("y", "c", "d") if name in outputs)
    rows = validated.task.m if isinstance(validated.task, Problem) else first.entry.rows(shape)
    scalars = {"m": rows, **validated.scalars, **first.scalars}
    workspace = torch.empty(max(plan.workspace_size for plan in plans.values()), dtype=torch.uint8, device=device)
    stream, pool = torch.cuda.current_stream().cuda_stream, torch.cuda.graph_pool_handle()
    repeated = [
        [{**call.tensors, **outputs} for call in each] * math.ceil(_MICROSECONDS_IN_A_GRAPH / guess / len(each))
        for each in calls
    ]

    graphs, expected = {}, None
    for tactics, plan in plans.items():
        launches = [
            [functools.partial(plan.launch, each, scalars, workspace, stream) for each in its] for its in repeated
        ]
        result.zero_()  # Otherwise a plan that writes nothing would pass with its predecessor's result.
        launches[0][0]()
        expected = result.float().clone() if expected is None else expected
        if (error := ((result - expected).norm() / expected.norm()).item()) < _TOLERANCE:
            graphs[tactics] = [capture(each, pool) for each in launches]
        else:
            print(f"  {tactics} is off by {error:.2f} of the result's norm", file=sys.stderr)
    times = iter(replay_in_turn([graph for each in graphs.values() for graph in each]))
    return {tactics: [next(times) / len(each) for each in repeated] for tactics in graphs}


@torch.no_grad()
def time_case(case: Case, trials: Sequence[Tactics], device: Device) -> timings.Timing:
    """Times the trials whose kernels are in Triton's cache. It raises if the incumbent cannot be timed."""
    calls = [[intercepted(call) for call in each] for each in case.calls(local_device())]
    task, incumbent, plans = calls[0][0].validate().task, trials[0], {}
    for tactics in trials:
        try:
            with contextlib.nullcontext() if tactics == incumbent else compile_queue.postponing():
                plans[tactics] = build(task, device, tactics)
        except compile_queue.Postponed:
            pass
        except Exception as failure:
            print(f"  {tactics} failed: {describe_failure(failure)}", file=sys.stderr)

    times = time_plans(plans, calls, sum(map(microseconds, case.problems(), itertools.repeat(device), incumbent)))
    baseline = times[incumbent]
    ratios = [
        {
            tactics[gemm]: [each / base for each, base in zip(its, baseline, strict=True)]
            for tactics, its in times.items()
            if tactics == incumbent or tactics[gemm] != incumbent[gemm]
        }
        for gemm in range(len(incumbent))
    ]
    print(f"  timed {len(times)} of {len(trials)} trials", file=sys.stderr)
    return timings.Timing(incumbent, baseline, ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, required=True, help="written anew after every case")
    parser.add_argument("--earlier", type=Path, default=timings.COMMITTED, metavar="FILE", help="the sweep to repeat")
    parser.add_argument("--leading", type=int, default=3, metavar="N", help="the model's tactics to add for each GEMM")
    parser.add_argument("--only", default="", metavar="TEXT", help="just the cases whose names hold this")
    parser.add_argument("--cached", action="store_true", help="skip a rival whose kernels are not in Triton's cache")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after so long")
    args, start = parser.parse_args(), time.monotonic()
    if (device := describe_device(local_device())).arch != 90:
        raise SystemExit("error: this needs a Hopper GPU")

    cases = [case for group in GROUPS.values() for case in group if args.only in str(case)]
    trials = list_trials(cases, device, timings.read(args.earlier).cases, args.leading)
    if not args.cached:
        compile_trials(trials, device)
    sweep = timings.Sweep(device, versions(), {})
    with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
        for case in itertools.takewhile(lambda _: time.monotonic() - start < args.seconds, trials):
            print(f"{time.monotonic() - start:5.1f} s  {case}", file=sys.stderr)
            try:
                sweep.cases[str(case)] = time_case(case, trials[case], device)
            except Exception as failure:
                print(f"  the case failed: {describe_failure(failure)}", file=sys.stderr)
                if not device_is_sound():
                    raise
            timings.write(sweep, args.output)
    print(f"timed {len(sweep.cases)} of {len(trials)} cases")


if __name__ == "__main__":
    main()
