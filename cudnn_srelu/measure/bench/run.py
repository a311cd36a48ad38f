"""Runs the cases in a worker process, so that a fault or a hang on the GPU costs one row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from cudnn_srelu.measure.bench import peers
from cudnn_srelu.measure.bench.cases import Case, Row
from cudnn_srelu.measure.bench.limits import Limits, measure_limits
from cudnn_srelu.measure.machine import local_device, package_version, versions
from cudnn_srelu.measure.progress import Progress
from cudnn_srelu.measure.workers import Isolated, warm_caches

Report = dict[str, Any]


def run_cases(
    cases: Sequence[tuple[str, Case]], seconds: float, jobs: int, progress: Progress, save: Callable[[Report], None]
) -> Report:
    """`cases` are by suite, and `save` is called after each. The workers take their settings from the environment."""
    report: Report = {"version": 1, "complete": False, "rows": []}
    compilations = {key: task for _, case in cases for key, task in case.compilations().items()}
    with Isolated(local_device().type == "cuda") as worker:
        # The first use of torch.compile in a process is slow, so let it overlap the other compilations.
        worker.prepare(functools.partial(peers.compile_epilogue, 8, 8))
        warm_caches(list(compilations.values()), jobs, progress)
        report["machine"], limits = worker.run(_describe_machine, seconds)
        report["limits"] = asdict(limits)
        for done, (suite, case) in enumerate(progress.over(cases, lambda pair: f"{pair[0]}: {pair[1]}"), 1):
            try:
                row = worker.run(_measure, case, limits, seconds)
            except ChildProcessError as error:
                row = Row(failed={"row": str(error)})
            report["rows"].append({"suite": suite, "name": str(case), **asdict(case), **asdict(row)})
            report["complete"] = done == len(cases)
            save(report)
            progress.log(f"[{done}/{len(cases)}] {suite}: {case}: {_summary(row)}")
    return report


def _measure(case: Case, limits: Limits, seconds: float) -> Row:
    row = Row()
    with row.attempt("row"):
        case.measure(row, local_device(), limits, seconds)
    return row


def _describe_machine(seconds: float) -> tuple[dict[str, str], Limits]:
    return versions() | {"humming": package_version("humming-kernels")}, measure_limits(local_device(), seconds)


def _summary(row: Row) -> str:
    times = ", ".join(f"{name} {time:.1f}" for name, time in row.microseconds.items())
    failures = (f"FAILED {name}: {reason}" for name, reason in row.failed.items())
    return "; ".join([*([f"{times} µs"] if times else []), *failures])
