"""`allow_fp8` as a key of the engine config and as a flag, and the check of results that it has rounded."""

from pathlib import Path

import pytest
import torch
import yaml
from cli_support import command_line

from cudnn_srelu import engine_config, explain, quantize
from cudnn_srelu.engines import reference
from cudnn_srelu.measure import tune
from cudnn_srelu.measure.accuracy import Expected, Mismatch
from cudnn_srelu.measure.inputs import Inputs, Outputs
from cudnn_srelu.measure.rounding import rounded_rows, rounded_weights
from cudnn_srelu.measure.workload import Workload

LARGE = "explain --shape 4096,4096,4096 --arch sm90"
CPU = torch.device("cpu")


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tune, "_FINAL_SECONDS", 0)
    yield from command_line(capsys, monkeypatch, tmp_path)


@pytest.fixture
def built(monkeypatch):
    problems, build = [], reference.gemm.gemm_plan
    monkeypatch.setattr(
        reference.gemm, "gemm_plan", lambda problem, *rest: problems.append(problem) or build(problem, *rest)
    )
    return problems


@pytest.mark.parametrize(
    ("keys", "flag", "rounds"),
    [
        ("", "", False),
        ("allow_fp8: true", "", True),
        ("allow_fp8: false", "--allow-fp8", True),
        ("allow_fp8: true\nexact: true", "--allow-fp8", False),
    ],
)
def test_explain_says_when_operands_are_rounded(cli, keys, flag, rounds):
    Path("pins.yaml").write_text(f"version: 1\n{keys}")
    told = cli(f"{LARGE} --config pins.yaml {flag} --json").json
    assert (told["rounds_to_fp8"], told["problem"]["allow_fp8"], told["plan"]["method"] == "round") == (rounds,) * 3
    assert ("it rounds both operands to FP8" in cli(f"{LARGE} --config pins.yaml {flag}").out) == rounds


def test_the_key_reaches_the_mirrored_api(cli, built):
    inputs = Inputs(Workload("nvfp4", 8, 32, 64), CPU)
    wrapper = inputs.wrapper_call(inputs.b)
    Path("pins.yaml").write_text("version: 1\nallow_fp8: yes")
    wrapper()
    with engine_config("pins.yaml"):
        wrapper()
        assert explain(wrapper).problem["allow_fp8"]
    assert [problem.allow_fp8 for problem in built] == [False, True]


def test_the_flag_reaches_every_call_of_bench(cli, built):
    assert cli("bench --suite backward,a16,host --shape 8,32,64 --format nvfp4 --seconds 0 --allow-fp8").status == 0
    assert {problem.allow_fp8 for problem in built} == {True}


def test_a_shape_is_tuned_with_and_without_it(cli):
    old = "{arch: cpu, format: nvfp4, m: 8, n: 32, k: 64, l: 1, operation: forward, grouping: dense, a_dtype: e2m1"
    Path("pins.yaml").write_text(f"version: 1\nrules:\n- {{match: {old}, d_dtype: bf16}}, engine: triton, tuned_on: }}")
    for flag in ("--allow-fp8", "", "--allow-fp8"):
        assert cli(f"tune --shape 8,32,64 -o pins.yaml {flag}").status == 0
    rules = yaml.safe_load(Path("pins.yaml").read_text())["rules"]
    assert [rule["match"]["allow_fp8"] for rule in rules] == [True, False]


def test_rows_are_rounded_under_a_power_of_two():
    rows = torch.tensor([[448, 17, 19, 2**-9], [449, 17, 19, 2**-9], [0, 0, 0, 0]]) * 2.0**-30
    wanted = torch.tensor([[448, 16, 20, 2**-9], [448, 16, 20, 0], [0, 0, 0, 0]]) * 2.0**-30
    assert torch.equal(rounded_rows(rows), wanted)


@pytest.mark.parametrize(("format", "wanted"), [("nvfp4", [10, 5]), ("mxfp4", [8, 6]), ("mxfp8", [10, 5])])
def test_weights_are_rounded_with_their_scales(format, wanted):
    values = torch.zeros(1, 64)
    values[0, :2], values[0, 32] = torch.tensor([9.75, 5.1]), 2.0**-30  # for NVFP4, 6 and 3 times 1.625
    got = rounded_weights(quantize(values, format, global_scale=1.0 if format == "nvfp4" else None))
    assert got[0, :2].tolist() == wanted and not got[0, 2:].any()


@pytest.mark.parametrize("rounded", [False, True])
def test_the_check_tells_rounded_operands_from_exact_ones(rounded):
    inputs = Inputs(Workload("nvfp4", 24, 96, 160), CPU)
    a, b = (each.values(0, torch.float32) for each in (inputs.a, inputs.b))
    a, b = (rounded_rows(a), rounded_weights(inputs.b.blocks(0))) if rounded else (a, b)
    c = (inputs.alpha * a @ b.T)[None]
    outputs = Outputs(inputs.prob[..., None] * c.relu().square(), c)
    Expected(inputs, rounded).check(outputs)
    with pytest.raises(Mismatch):
        Expected(inputs, not rounded).check(outputs)
