"""The real cuDNN executes public calls for GPUs that are not present, up to the launch.

Planning and compiling do not check a call's shapes, overrides or addresses. Only `execute` does.
"""

import json
import sys
from pathlib import Path

import pytest
from stand_in_driver import run_beside_stand_in

from cudnn_srelu.formats import FORMATS

# A call of these has no amax, no quantized D and one batch, so nothing needs to be zeroed or rearranged.
ALIGNED = ("plain", *FORMATS, "mxfp8 wrapper")
WHOLE_BUCKETS = (16, 32, 64, *range(128, 1025, 128))
# Later versions call the CUDA runtime before they launch, and so stop there. Any version does for a reduction.
LAST_TO_REACH_THE_LAUNCH = 92499
REDUCING = ("nvfp4 wrapper", "backward wrapper")


def endings(answers):
    return {(name, int(m)): ending for name, by_m in answers["calls"].items() for m, ending in by_m.items()}


# One test for each GPU, so that parallel workers do not repeat its compilations.
@pytest.mark.parametrize("arch", [100, 120])
def test_cudnn_executes_every_call(arch):
    script = Path(__file__).with_name("execute_real_cudnn.py")
    done = run_beside_stand_in([sys.executable, script, str(arch)], willing=True)
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout)
    version, calls = answers["version"], endings(answers)
    assert {(name, m) for name in FORMATS for m in range(1, 18)} <= calls.keys()

    if arch == 120:
        assert all("does not compile" in calls.pop(("mxfp4_16", m))["error"] for m in range(1, 18))
    if version == 92300:
        assert all("install 9.23.1 or later" in ending["error"] for ending in calls.values())
        return
    check_that_each_call_is_executed_once(calls, version)
    check_that_aligned_calls_copy_nothing(calls, version)
    check_that_only_a_refusal_is_taken_for_one(answers)


def check_that_each_call_is_executed_once(calls, version):
    assert {call: ending["error"] for call, ending in calls.items() if ending["error"]} == {}
    assert {ending["executions"] for ending in calls.values()} == {1}
    if version <= LAST_TO_REACH_THE_LAUNCH:
        assert {ending["launches"] for (name, _), ending in calls.items() if name not in REDUCING} == {1}


def check_that_aligned_calls_copy_nothing(calls, version):
    """Without overrides, an M below its bucket is padded; above 1024 it has a graph of its own."""
    aligned = {call: ending for call, ending in calls.items() if call[0] in ALIGNED}
    padded = {(name, m) for name, m in aligned if version < 92301 and m <= 1024 and m not in WHOLE_BUCKETS}
    assert {call for call, ending in aligned.items() if ending["writes"]} == padded


def check_that_only_a_refusal_is_taken_for_one(answers):
    assert answers["failure"].startswith("RuntimeError") and "CUDNN_STATUS_EXECUTION_FAILED" in answers["failure"]
    (refusal,) = set(answers["refusals"])  # the same words for any shape, so that the user is warned once
    assert refusal.endswith("refuses to execute its plan: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH")
