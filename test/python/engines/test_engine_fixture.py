"""Of all that a cuDNN engine may refuse, only a refusal to offer candidates skips a test."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from declining import was_declined

from cudnn_srelu.errors import Unsupported
from cudnn_srelu.measure.inputs import problem_of
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning import pinned, select
from cudnn_srelu.problem import KNOWN_GPUS


@pytest.mark.parametrize(
    ("step", "reason", "skips"),
    [("candidates", "no such kernel", True), ("candidates", "cuDNN could not be asked", False), ("build", "no", False)],
)
def test_a_failed_build_is_not_a_skip(step, reason, skips, monkeypatch, request):
    def refuse(*_):
        raise Unsupported(reason)

    engine = SimpleNamespace(**{"candidates": lambda *_: [{}], step: refuse})
    for module in ("ranking", "selection"):
        monkeypatch.setattr(f"cudnn_srelu.planning.{module}.load_engine", lambda name: engine)
    with pinned("cudnn"), pytest.raises(Unsupported, match=reason) as caught:
        select(problem_of(Workload("nvfp4", 16, 128, 128)), replace(KNOWN_GPUS[100], name=request.node.name))
    assert was_declined(caught.value) == skips
