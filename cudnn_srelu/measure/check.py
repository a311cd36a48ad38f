"""`cudnn-srelu check`: every engine against the equations in float64, on this machine."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cudnn_srelu.cli.output import describe_failure, print_table, progress_bar
from cudnn_srelu.engines import ENGINE_NAMES
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.measure.accuracy import Expected
from cudnn_srelu.measure.machine import local_device, versions
from cudnn_srelu.measure.operands import Operands, Pin, call_once
from cudnn_srelu.measure.problems import problem_of
from cudnn_srelu.measure.workers import Isolated, warm_caches
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning import settings
from cudnn_srelu.planning.ranking import engines_to_try
from cudnn_srelu.problem import describe_device

Verdict = dict[str, Any]

# M, N and K differ and are ragged, yet within what cuDNN accepts on Blackwell.
_PLAIN = Workload("nvfp4", 200, 288, 320)
WORKLOADS = (
    _PLAIN,
    replace(_PLAIN, m=1),
    replace(_PLAIN, m=1100, n=1056, k=1024, d_dtype="fp32"),
    replace(_PLAIN, format="mxfp4", l=2, d_dtype="fp16"),
    replace(_PLAIN, format="mxfp4_16"),
    replace(_PLAIN, format="mxfp8", m=208, transposed=True),
    replace(_PLAIN, format="mxfp8", d_dtype="mxfp8"),
    replace(_PLAIN, format="mxfp8_e5m2", m=17),
    replace(_PLAIN, bias=True, d_dtype="nvfp4"),
    replace(_PLAIN, m=17, a_dtype="bf16", activation="none"),
    replace(_PLAIN, format="fp8", per_channel=True),
    replace(_PLAIN, format="mxfp8", backward=True),
    replace(_PLAIN, m=3 * 256, l=3, grouping="contiguous"),
    replace(_PLAIN, l=3, grouping="masked", expected_m=40, routing="skewed"),
)


def check(workloads: Sequence[Workload], engines: Sequence[str], jobs: int) -> dict[str, Any]:
    device, exact = describe_device(local_device()), settings().config.exact
    engines = engines or [name for name in ENGINE_NAMES if not (name == "reference" and device.is_gpu)]
    verdicts: dict[tuple[Workload, str], Verdict] = {}
    for workload in workloads:
        for choice in engines_to_try(engines, device):
            try:
                choice.candidates(problem_of(workload, exact), device)
                verdicts[workload, choice.rule.engine] = {}
            except Unsupported as reason:
                verdicts[workload, choice.rule.engine] = {"status": "declined", "reason": str(reason)}
    accepted = [pair for pair, verdict in verdicts.items() if not verdict]

    with progress_bar() as progress, Isolated(device.is_gpu) as worker:
        warm = [functools.partial(call_once, workload, Pin(engine, exact=exact)) for workload, engine in accepted]
        warm_caches(warm, jobs, progress)
        bar = progress.add_task("", total=len(accepted))
        for workload, engine in accepted:
            progress.update(bar, description=f"{workload}: {engine}")
            try:
                verdicts[workload, engine] = worker.run(_verdict, workload, Pin(engine, exact=exact))
            except ChildProcessError as error:
                verdicts[workload, engine] = {"status": "failed", "reason": str(error)}
            progress.advance(bar)

    results = [{"name": str(workload), "engine": engine, **verdict} for (workload, engine), verdict in verdicts.items()]
    statuses = {result["status"] for result in results}
    return {
        "version": 1,
        "ok": "ok" in statuses and "failed" not in statuses,
        "machine": versions(),
        "results": results,
    }


def _verdict(workload: Workload, pin: Pin) -> Verdict:
    try:
        operands = Operands(workload, local_device())
        recording, selection = operands.record(pin, cold=False)
        error = Expected(operands).check_replay(recording)
    except Exception as failure:
        return {"status": "failed", "reason": describe_failure(failure)}
    return {"status": "ok", "error": error, "knobs": dict(selection.knobs)}


def print_report(report: dict[str, Any]) -> None:
    results = report["results"]
    print_table(["component", "version"], report["machine"].items())
    engines = list(dict.fromkeys(result["engine"] for result in results))
    rows: dict[str, list[str]] = {}
    for result in results:
        cell = {"ok": f"ok {result.get('error', 0):.0e}", "declined": "declined", "failed": "FAILED"}[result["status"]]
        rows.setdefault(result["name"], [result["name"]]).append(cell)
    print_table(["case", *engines], rows.values())
    declined = Counter((each["engine"], each["reason"]) for each in results if each["status"] == "declined")
    for (engine, reason), count in sorted(declined.items()):
        print(f"{engine} declined {count}: {reason}")
    for result in results:
        if result["status"] == "failed":
            print(f"{result['engine']} FAILED {result['name']}: {result['reason']}")
    counts = Counter(result["status"] for result in results)
    print(f"{counts['ok']} ok, {counts['failed']} failed, {counts['declined']} declined.")
    print("Beside each ok: the largest error of D over its largest value, which includes rounding to D's format.")
