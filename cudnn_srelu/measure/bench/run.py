"""Runs the cases in a worker process, so that a fault or a hang on the GPU costs one cell."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cudnn_srelu.measure.bench import peers
from cudnn_srelu.measure.bench.limits import Limits, measure_limits
from cudnn_srelu.measure.bench.row import WHOLE_ROW, Case, Row
from cudnn_srelu.measure.machine import local_device, package_version, versions
from cudnn_srelu.measure.progress import Progress
from cudnn_srelu.measure.workers import Isolated, warm_caches
from cudnn_srelu.problem import describe_device
from cudnn_srelu.problem.device import describe_hardware

Report = dict[str, Any]

VERSION = 2  # adds `run_as` and linear layers, which a reader of version 1 would mistake for other things


def run_cases(
    cases: Sequence[tuple[str, Case]], seconds: float, jobs: int, progress: Progress, save: Callable[[Report], None]
) -> Report:
    """Measures each suite's cases, and calls `save` after each. Workers take their settings from the environment."""
    report: Report = {"version": VERSION, "run_as": _run_as(), "complete": False, "rows": []}
    # Each case names its longest compilations first, and those start first.
    by_rank = itertools.zip_longest(*(case.compilations().items() for _, case in cases))
    compilations = dict(filter(None, itertools.chain.from_iterable(by_rank)))
    with Isolated(local_device().type == "cuda") as worker:
        # The first use of torch.compile in a process is slow, so let it overlap the other compilations.
        worker.prepare(functools.partial(peers.compile_epilogue, 8, 8))
        warm_caches(list(compilations.values()), jobs, progress)
        report["machine"], limits = worker.run(_describe_machine, seconds)
        report["limits"] = asdict(limits)
        for done, (suite, case) in enumerate(progress.over(cases, lambda pair: f"{pair[0]}: {pair[1]}"), 1):
            row = _measure_in(worker, case, limits, seconds)
            results = {key: value for key, value in asdict(row).items() if key != "marker"}
            report["rows"].append({"suite": suite, "name": str(case), **asdict(case), **results})
            report["complete"] = done == len(cases)
            save(report)
            progress.log(f"[{done}/{len(cases)}] {suite}: {case}: {_summary(row)}")
    return report


def _run_as() -> dict[str, str] | None:
    """Says whose code the figures are of, if it is not this GPU's own."""
    device = describe_device(local_device())
    if not device.host_arch:
        return None
    arch = device.arch_name.upper()
    note = (
        f"Our figures and Humming's are of {arch}'s code on {describe_hardware().name}, and are not the speed of "
        f"an {arch} GPU. The other peers and the limits use this GPU's own code."
    )
    return {"arch": device.arch_name, "note": note}


def _measure_in(worker: Isolated, case: Case, limits: Limits, seconds: float) -> Row:
    """Measures a row. If a contender takes the worker down with it, the row is run again without that one."""
    failed: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        marker = Path(folder, "contender")
        while WHOLE_ROW not in failed:
            marker.write_text(WHOLE_ROW)
            try:
                return worker.run(_measure, case, Row(failed=dict(failed), marker=marker), limits, seconds)
            except ChildProcessError as error:
                failed[marker.read_text() or WHOLE_ROW] = str(error)
    return Row(failed=failed)


def _measure(case: Case, row: Row, limits: Limits, seconds: float) -> Row:
    row.attempt(WHOLE_ROW, case.measure, row, local_device(), limits, seconds)
    return row


def _describe_machine(seconds: float) -> tuple[dict[str, str], Limits]:
    return versions() | {"humming": package_version("humming-kernels")}, measure_limits(local_device(), seconds)


def _summary(row: Row) -> str:
    times = ", ".join(f"{name} {time:.1f}" for name, time in row.microseconds.items())
    failures = (f"FAILED {name}: {reason}" for name, reason in row.failed.items())
    return "; ".join([*([f"{times} µs"] if times else []), *failures])
