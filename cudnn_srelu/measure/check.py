"""`cudnn-srelu check`: every engine against the equations in float64, on this machine."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cudnn_srelu.engines import ENGINE_NAMES
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.measure.accuracy import Expected
from cudnn_srelu.measure.inputs import Inputs, Pin, call_once, problem_of
from cudnn_srelu.measure.machine import local_device, versions
from cudnn_srelu.measure.progress import Progress, describe_failure
from cudnn_srelu.measure.workers import Isolated, warm_caches
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning import settings
from cudnn_srelu.planning.explanation import rounds_to_fp8
from cudnn_srelu.planning.ranking import engines_to_try
from cudnn_srelu.problem import describe_device

Verdict = dict[str, Any]

# M, N and K differ and are ragged, yet within what cuDNN accepts on Blackwell.
_PLAIN = Workload("nvfp4", 200, 288, 320)
WORKLOADS = (
    _PLAIN,
    replace(_PLAIN, m=1),
    replace(_PLAIN, m=1100, n=1056, k=1024, d_dtype="fp32"),
    replace(_PLAIN, m=520, n=1056, k=2048, a_dtype="bf16", allow_fp8=True),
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


def check(workloads: Sequence[Workload], engines: Sequence[str], jobs: int, progress: Progress) -> dict[str, Any]:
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

    with Isolated(device.is_gpu) as worker:
        warm = [functools.partial(call_once, workload, Pin(engine, exact=exact)) for workload, engine in accepted]
        warm_caches(warm, jobs, progress)
        for workload, engine in progress.over(accepted, lambda pair: f"{pair[0]}: {pair[1]}"):
            try:
                verdicts[workload, engine] = worker.run(_verdict, workload, Pin(engine, exact=exact))
            except ChildProcessError as error:
                verdicts[workload, engine] = {"status": "failed", "reason": str(error)}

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
        inputs = Inputs(workload, local_device())
        recording, selection = inputs.record(pin, cold=False)
        error = Expected(inputs, rounds_to_fp8(selection.knobs)).check_replay(recording)
    except Exception as failure:
        return {"status": "failed", "reason": describe_failure(failure)}
    return {"status": "ok", "error": error, "knobs": dict(selection.knobs)}
