"""Runs the cases in a worker process, so that a fault or a hang on the GPU costs one row."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cudnn_srelu.cli.output import note, print_table, progress_bar, to_json
from cudnn_srelu.files import replace_file
from cudnn_srelu.measure.bench import peers
from cudnn_srelu.measure.bench.cases import Case, Row
from cudnn_srelu.measure.bench.limits import Limits, measure_limits
from cudnn_srelu.measure.machine import local_device, package_version, versions
from cudnn_srelu.measure.workers import Isolated, warm_caches

Report = dict[str, Any]


def run_cases(cases: Sequence[tuple[str, Case]], seconds: float, jobs: int, output: Path | None) -> Report:
    """`cases` are by suite. The workers take the engine and the config from the environment."""
    report: Report = {"version": 1, "complete": False, "rows": []}
    compilations = {key: task for _, case in cases for key, task in case.compilations().items()}
    with progress_bar() as progress, Isolated(local_device().type == "cuda") as worker:
        # The first use of torch.compile in a process is slow, so let it overlap the other compilations.
        worker.prepare(functools.partial(peers.compile_epilogue, 8, 8))
        warm_caches(list(compilations.values()), jobs, progress)
        report["machine"], limits = worker.run(_describe_machine, seconds)
        report["limits"] = asdict(limits)
        bar = progress.add_task("", total=len(cases))
        for done, (suite, case) in enumerate(cases, 1):
            progress.update(bar, description=f"{suite}: {case}")
            try:
                row = worker.run(_measure, case, limits, seconds)
            except ChildProcessError as error:
                row = Row(failed={"row": str(error)})
            report["rows"].append({"suite": suite, "name": str(case), **asdict(case), **asdict(row)})
            report["complete"] = done == len(cases)
            if output:
                replace_file(output, to_json(report).encode())
            if progress.disable:
                note(f"[{done}/{len(cases)}] {suite}: {case}: {_summary(row)}")
            progress.advance(bar)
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


def tabulate(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The headers and cells for one suite's rows."""
    contenders = list(dict.fromkeys(name for row in rows for name in (*row["microseconds"], *row["failed"])))

    def cell(row: dict[str, Any], name: str) -> str:
        if name not in row["microseconds"]:
            return "FAILED" if name in row["failed"] else "-"
        ratio = f" ({row['speedup'][name]:.2f}×)" if name in row["speedup"] else ""
        return f"{row['microseconds'][name]:.1f}{ratio}"

    def share(limit: dict[str, Any] | None) -> str:
        return f"{limit['share']:.0%} of {limit['bound']}" if limit else "-"

    cells = [
        [row["name"], row["engine"] or "-", *(cell(row, name) for name in contenders), share(row["limit"])]
        for row in rows
    ]
    return ["case", "engine", *(f"{name}, µs" for name in contenders), "limit"], cells


def by_suite(rows: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    return {row["suite"]: [each for each in rows if each["suite"] == row["suite"]] for row in rows}


def describe_limits(report: Report) -> str:
    limits = report["limits"]
    fp8 = f", FP8 matmul {limits['fp8_tflops']:.4g} TFLOP/s" if limits["fp8_tflops"] else ""
    where = "CPU" if report["machine"]["gpu"] == "none" else report["machine"]["gpu"]
    return f"{where}: copy {limits['copy_tb_per_s']:.3g} TB/s, bf16 matmul {limits['bf16_tflops']:.4g} TFLOP/s{fp8}."


def print_report(report: Report) -> None:
    print(f"{describe_limits(report)} In brackets: that time over ours.\n")
    for suite, rows in by_suite(report["rows"]).items():
        print_table(*tabulate(rows), title=suite)
    for remark in remarks(report):
        print(remark)


def remarks(report: Report) -> list[str]:
    rows = report["rows"]
    skips = dict.fromkeys(f"Skipped {name}: {reason}" for row in rows for name, reason in row["skipped"].items())
    return [*skips, *(f"FAILED {row['name']}, {name}: {why}" for row in rows for name, why in row["failed"].items())]
