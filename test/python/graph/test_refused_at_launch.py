"""When cuDNN builds a plan and then will not execute it, the call goes on with the next candidate."""

import contextlib
import importlib
import warnings
from dataclasses import replace
from itertools import count

import cudnn
import oracle
import pytest
import torch
import yaml
from graph_evaluator import EvaluatedGraph, put_in_place_of_cudnn
from graph_problems import Case

import cudnn_srelu
from cudnn_srelu.dispatch import cache, prepared
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.graph.builder import build_graph
from cudnn_srelu.planning import pinned
from cudnn_srelu.problem import KNOWN_GPUS

REFUSED = "CUDNN_STATUS_NOT_SUPPORTED_INVALID_DYNAMIC_SHAPE"
_serial_numbers = count()


class FussyGraph(EvaluatedGraph):
    """Has two kernels. Those in `statuses` fail at execute, in the frontend's words."""

    statuses: dict
    tried: list

    def get_execution_plan_count(self):
        return 2

    def get_engine_and_knobs_at_index(self, index):
        return 9, {cudnn.knob_type.KERNEL_CFG: index}

    def create_execution_plan(self, engine_id, knobs):
        self.kernel = knobs[cudnn.knob_type.KERNEL_CFG]

    def get_workspace_size_plan_at_index(self, *arguments, **overrides):
        return 1000 << 10 * self.kernel

    def execute(self, variant_pack, workspace, **options):
        self.tried.append(self.kernel)
        if status := self.statuses.get(self.kernel):
            shapes = options["override_shapes"]
            raise RuntimeError(f"execute(...) failed with message: Reason: dims {shapes}, and code: {status}")
        super().execute(variant_pack, workspace, **options)


@pytest.fixture(autouse=True)
def fussy_cudnn_on_a_new_blackwell(monkeypatch):
    """A device of its own gives each test plans, refusals and warnings of its own."""
    put_in_place_of_cudnn(monkeypatch)
    monkeypatch.setattr(cudnn, "pygraph", FussyGraph)
    FussyGraph.statuses, FussyGraph.tried = {0: REFUSED}, []
    device = replace(KNOWN_GPUS[100], name=f"B200 number {next(_serial_numbers)}")
    for module in (prepared, importlib.import_module("cudnn_srelu.api.plan_graph")):
        monkeypatch.setattr(module, "describe_device", lambda torch_device: device)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cache.clear()
    yield
    cache.clear()


def run_and_check(m):
    """The selection that ran."""
    a, b = (oracle.random_operand("mxfp8", rows, 128, seed=rows) for rows in (m, 24))
    prob = oracle.uniform(1, m, 1, seed=1).float()
    with record() as launches, oracle.PoisonedAllocations():
        result = cudnn_srelu.gemm_srelu_wrapper_sm100(
            a.data(), b.data(), a.scales(), b.scales(), oracle.matrix(prob, "cpu"), sf_vec_size=32
        )
    _, d = oracle.forward(oracle.product(a.values, b.values), prob.double())
    oracle.assert_stored("D", result["d_tensor"], d)
    (launched,) = launches
    return launched.selection


def test_the_next_kernel_runs_from_then_on_after_one_warning():
    with pytest.warns(UserWarning, match=f"cudnn gives way .* {REFUSED}") as warned:
        kernels = [run_and_check(m).knobs["KERNEL_CFG"] for m in (6, 6, 7, 7)]
    assert kernels == [1, 1, 1, 1]
    assert FussyGraph.tried == [0, 1, 1, 0, 1, 1]
    assert len(warned) == 1


def test_the_next_engine_runs_if_every_kernel_is_refused(tmp_path):
    FussyGraph.statuses[1] = REFUSED
    rules = [{"engine": "cudnn", "fallback": True}, {"engine": "reference"}]
    (path := tmp_path / "engines.yaml").write_text(yaml.safe_dump({"version": 1, "rules": rules}))
    with cudnn_srelu.engine_config(path), pytest.warns(UserWarning, match="gives way") as warned:
        assert [run_and_check(6).engine for _ in range(2)] == ["reference", "reference"]
    assert FussyGraph.tried == [0, 1]
    assert len(warned) == 1


def test_a_pinned_plan_does_not_give_way():
    with pinned("cudnn", {"KERNEL_CFG": 0}):
        for _ in range(2):
            with pytest.raises(Unsupported, match=f"cudnn, demanded by .* {REFUSED}"):
                run_and_check(6)
    assert FussyGraph.tried == [0, 0]


@pytest.mark.parametrize("status", ["CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER", "CUDNN_STATUS_INTERNAL_ERROR"])
def test_a_failure_that_may_be_the_gpus_is_raised(status):
    FussyGraph.statuses[0] = status
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match=status):
        warnings.simplefilter("error")
        run_and_check(6)
    assert FussyGraph.tried == [0]


def test_a_planned_graph_goes_on_with_the_workspace_that_it_asked_for():
    first, second = Case(), Case()
    plan = cudnn_srelu.plan_graph(build_graph(first.problem))
    workspace = torch.empty(plan.get_workspace_size(), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="gives way") as warned:
        for case in (first, second):
            plan.execute({**case.tensors, "host_alpha": torch.tensor(case.alpha)}, workspace)
            case.check()
    assert plan.get_workspace_size() > len(workspace)
    assert FussyGraph.tried == [0, 1, 1]
    assert len(warned) == 1
