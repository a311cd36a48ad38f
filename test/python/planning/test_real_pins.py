"""Pins in YAML, through the real engines."""

import json
import sys

import pytest
import torch
import yaml
from planning_support import problem
from stand_in_driver import run_beside_stand_in

import cudnn_srelu
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.measure.accuracy import Expected
from cudnn_srelu.measure.inputs import Inputs
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning import explain_problem
from cudnn_srelu.planning.config.schema import read_config
from cudnn_srelu.problem import KNOWN_GPUS
from cudnn_srelu.resources import data_folder


def pin(path, **rule):
    path.write_text(yaml.safe_dump({"version": 1, "rules": [rule]}))
    return path


def test_shipped_rules_never_stand_in_a_calls_way():
    shipped = {path.stem: read_config(path) for path in data_folder("engine_configs").iterdir()}
    assert set(shipped) == {"sm90", "sm100", "sm103", "sm110", "sm120", "sm121"}
    assert all(rule.fallback and not config.exact for config in shipped.values() for rule in config.rules)
    assert [name for name, config in shipped.items() if any(rule.knobs for rule in config.rules)] in ([], ["sm90"])


@pytest.mark.parametrize("m", [16, 4096])
def test_every_listed_candidate_can_be_pinned(tmp_path, m):
    asked = problem(m, 4096, 4096), KNOWN_GPUS[90]
    candidates = explain_problem(*asked).candidates
    assert {"hopper", "triton"} <= {each.engine for each in candidates}
    for engine, knobs in candidates[:3] + [each for each in candidates if each.engine == "triton"][-2:]:
        with cudnn_srelu.engine_config(pin(tmp_path / "pins.yaml", engine=engine, knobs=dict(knobs))):
            told = explain_problem(*asked)
        assert (told.engine, told.plan) == (engine, knobs)


def test_a_warm_call_follows_the_config(tmp_path):
    inputs = Inputs(Workload("nvfp4", 8, 32, 64), torch.device("cpu"))
    call = inputs.call(inputs.b)
    call()
    refused = pytest.raises(ValueError, match=r"triton, demanded by the rule at .*pins\.yaml:2, cannot run")
    with cudnn_srelu.engine_config(pin(tmp_path / "pins.yaml", engine="triton")), refused:
        call()
    assert Expected(inputs).check(call()) < 2**-8


SM100_PROGRAM = """
import json, sys
import cudnn
from cudnn_srelu.cli import main

pinned, create = [], cudnn.pygraph.create_execution_plan

def spy(graph, engine_id, knobs):
    pinned.append([engine_id, {knob.name: value for knob, value in knobs.items()}])
    return create(graph, engine_id, knobs)

cudnn.pygraph.create_execution_plan = spy
for more in ([], ["--backward"], ["--config", sys.argv[1]]):
    assert main(["explain", "--arch", "sm100", "--shape", "256,256,512", "--json", *more]) == 0
    print("\\f")

from cudnn_srelu.problem import KNOWN_GPUS
from cudnn_srelu.planning import engine_config, select
from cudnn_srelu.measure.inputs import problem_of
from cudnn_srelu.measure.workload import Workload

pinned.clear()
cudnn.pygraph.build_plan_at_index = lambda *_: sys.exit(print(json.dumps(pinned[-1])))  # the rest needs the device
with engine_config(sys.argv[1]):
    select(problem_of(Workload("nvfp4", 256, 256, 512)), KNOWN_GPUS[100])
"""


def test_sm100_takes_cudnns_first_pick_or_the_pinned_kernel(tmp_path):
    path = pin(tmp_path / "pins.yaml", engine="cudnn", knobs={"engine_id": 9, "KERNEL_CFG": 1})
    done = run_beside_stand_in([sys.executable, "-c", SM100_PROGRAM, str(path)])
    assert done.returncode == 0, done.stderr
    default, backward, with_pin, (engine_id, knobs) = map(json.loads, done.stdout.split("\f"))
    assert default["engine"] == "cudnn" and "sm100.yaml" in default["chosen_by"]
    assert backward["engine"] == "triton" and "pin only" in backward["declined"]["cudnn"]
    assert default["plan"]["KERNEL_CFG"] != with_pin["plan"]["KERNEL_CFG"] == 1
    assert (engine_id, knobs["KERNEL_CFG"]) == (9, 1)


@pytest.mark.gpu
def test_a_pin_reaches_cudnns_execution_plan(tmp_path, monkeypatch):
    import cudnn

    inputs = Inputs(Workload("nvfp4", 120, 384, 448), torch.device("cuda"))
    call = inputs.call(inputs.b)
    knobs = [each.knobs for each in cudnn_srelu.explain(call).candidates if each.engine == "cudnn_expanded"][1]
    created, create = [], cudnn.pygraph.create_execution_plan

    def spy(graph, engine_id, chosen):
        created.append({"engine_id": engine_id, **{knob.name: value for knob, value in chosen.items()}})
        return create(graph, engine_id, chosen)

    monkeypatch.setattr(cudnn.pygraph, "create_execution_plan", spy)
    path = pin(tmp_path / "pins.yaml", engine="cudnn_expanded", knobs=dict(knobs))
    with cudnn_srelu.engine_config(path), record() as launches:
        Expected(inputs).check(call())
    assert [(selection.engine, selection.knobs) for _, _, selection in launches] == [("cudnn_expanded", knobs)]
    assert created[-1] == {name: value for name, value in knobs.items() if name != "exact_shape"}
