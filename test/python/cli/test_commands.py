"""demo, run, explain, tune and check, on the CPU."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from cli_support import Tampered, command_line, spoil_one_element
from safetensors.torch import save_file

import cudnn_srelu
from cudnn_srelu.engines import reference
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.measure import check, tune
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning.config import schema


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tune, "_FINAL_SECONDS", 0)
    yield from command_line(capsys, monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("explian", 2, "explian"),
        ("explain", 2, "--shape"),
        ("explain --shape 1,2", 2, "'1,2' is not M,N,K or M,N,K,L"),
        ("explain --shape 1,-2,4", 2, "whole numbers"),
        ("explain --shape 0,2,4", 2, "must be from 1"),
        ("explain --shape 1,2,3", 1, "K is 3"),
        ("explain --shape 2000000000,2,2000000000", 1, "too large to address"),
        ("explain --shape 1,2,4 --format nvpf4", 2, "did you mean 'nvfp4'?"),
        ("explain --shape 1,2,4 --arch sm101", 2, "valid: cpu, sm80"),
        ("explain --shape 1,2,4 --expected-m 1", 1, "--grouping masked"),
        ("explain --shape 1,2,4 --backward --grouping masked", 1, "the backward pass takes dense"),
        ("explain --shape 1,2,4 --config absent.yaml --json", 1, "absent.yaml: cannot read"),
        ("explain --shape 1,2,4 --config typo.yaml", 1, "typo.yaml:2: in the config, unknown key 'rule'"),
        ("explain --shape 1,2,4 --config hopper.yaml", 1, "hopper.yaml:2, cannot run this problem on cpu"),
        ("demo --config hopper.yaml", 1, "cannot run this problem on cpu"),
        ("demo --input absent", 1, "no such file"),
        ("demo --input typo.yaml", 1, "not a readable safetensors file"),
        ("run absent.py", 2, "absent.py"),
        ("run .", 2, "is a directory"),
        ("run --config typo.yaml typo.yaml", 1, "typo.yaml:2"),
        ("tune --shape 1,2,4 -o typo.yaml", 1, "typo.yaml:2"),
        ("tune --shape 1,2,4 -o absent/pins.yaml", 1, "its folder does not exist"),
        ("tune --shape 1,2,4 -o .", 1, "not a regular file"),
        ("tune --shape 1,2,4 -o pins.yaml --engine triton", 1, "no candidate ran nvfp4 1×2×4 correctly (triton:"),
        ("tune --shape 1000000000,2,1000000000 -o pins.yaml", 1, "allocate"),
        ("check --engine tritn", 2, "did you mean 'triton'?"),
        ("bench", 1, "there is no GPU"),
        ("bench --suite tabel", 2, "did you mean 'table'?"),
        ("bench --shape 1,2,4 -o absent/results.json", 1, "its folder does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(cli, line, status, message):
    files = {"typo.yaml": "version: 1\nrule: []", "hopper.yaml": "version: 1\nrules: [{engine: hopper}]"}
    for name, text in files.items():
        Path(name).write_text(text)
    outcome = cli(line)
    assert (outcome.status, outcome.out) == (status, "")
    assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1 and message in outcome.err
    assert {path.name: path.read_text() for path in Path().iterdir()} == files
    assert "CUDNN_SRELU_ENGINE_CONFIG" not in os.environ


def test_help_and_version(cli):
    assert all(name in cli("").out for name in ("demo", "run", "explain", "tune", "check", "bench"))
    assert cli("--version") == (0, f"{cudnn_srelu.__version__}\n", "")


def test_demo(cli):
    outcome = cli("demo")
    assert outcome.status == 0 and all(word in outcome.out for word in ("engine  reference", "float64", "µs"))


def test_demo_takes_the_users_tensors(cli):
    torch.manual_seed(0)
    save_file({"x": torch.randn(2, 3, 40).half(), "weight": torch.randn(24, 40)}, "mine.safetensors")
    report = cli("demo --input mine.safetensors --format MXFP8 --json").json
    assert [report[key] for key in ("m", "n", "k", "format", "engine")] == [6, 24, 40, "mxfp8", "reference"]
    assert 0 < report["error"] <= 2**-8 < report["error_with_quantization"] < 0.2


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (None, "no tensor named x; it holds weight"),
        (torch.ones(2, 6), "x is (2, 6) and weight is (4, 8)"),
        (torch.ones(0, 8), "not empty"),
        (torch.ones(2, 8, dtype=torch.int8), "x is torch.int8"),
        (torch.full((2, 8), torch.nan), "x holds NaN"),
        (torch.full((2, 8), 1e30), "not finite"),
    ],
)
def test_demo_names_what_is_wrong_with_a_file(cli, x, message):
    save_file({"weight": torch.ones(4, 8)} | ({} if x is None else {"x": x}), "mine.safetensors")
    outcome = cli("demo --input mine.safetensors")
    assert outcome.status == 1 and message in outcome.err


@pytest.fixture
def own_process_state(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    cudnn_srelu.uninstall()


def test_run_gives_a_program_our_api_its_arguments_and_its_exit(cli, own_process_state):
    Path("pins.yaml").write_text("version: 1\nexact: true")
    Path("app").mkdir()
    Path("app/beside_the_script.py").write_text("from cudnn import GemmSreluSm100")
    Path("app/main.py").write_text(
        "import sys, beside_the_script, cudnn_srelu.planning as planning\n"
        "ours = beside_the_script.GemmSreluSm100.__module__.startswith('cudnn_srelu')\n"
        "sys.exit((__name__, sys.argv, ours, planning.settings().config.exact))"
    )
    with pytest.raises(SystemExit) as stopped:
        cli("run --config pins.yaml app/main.py --config x --help -- 1")
    assert stopped.value.code == ("__main__", ["app/main.py", "--config", "x", "--help", "--", "1"], True, True)


def test_run_leaves_a_programs_errors_alone(cli, own_process_state):
    Path("main.py").write_text("raise ValueError('mine')")
    with pytest.raises(ValueError, match="mine"):
        cli("run main.py")


def test_explain_plans_for_an_absent_gpu_and_allocates_nothing(cli):
    report = cli("explain --format NVFP4 --shape 1000000x1048576x4096 --arch SM_90 --json").json
    assert report["candidates"][0] == {"engine": report["engine"], "knobs": report["plan"]}
    assert (report["version"], report["device"]["arch"], report["problem"]["m"]) == (1, 90, 1000000)
    assert {each["engine"] for each in report["candidates"]} | set(report["declined"]) == set(schema.ENGINE_NAMES)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no driver")
def test_explain_says_when_cudnn_could_not_be_asked(cli):
    outcome = cli("explain --shape 256,256,512 --arch sm100")
    assert outcome.status == 0 and "cudnn: cuDNN could not be asked" in outcome.out


@pytest.mark.parametrize(
    "variant",
    [
        "--shape 8,32,64",
        "--shape 8,32,64 --backward --format mxfp8",
        "--shape 8,32,64,3 --grouping contiguous --a-dtype fp16 --bias",
        "--shape 8,32,64,3 --grouping masked --expected-m 2 --d-dtype mxfp4",
        "--shape 8,32,63 --format fp8 --per-channel --activation none",
    ],
)
def test_a_tuned_rule_is_stamped_and_then_chosen(cli, variant):
    assert cli(f"tune {variant} -o pins.yaml").status == 0
    (rule,) = yaml.safe_load(Path("pins.yaml").read_text())["rules"]
    assert rule["tuned_on"]["torch"] == torch.__version__ and {"gpu", "cudnn", "triton"} <= set(rule["tuned_on"])
    assert cli(f"explain {variant} --config pins.yaml --json").json["chosen_by"] == "the rule at pins.yaml:3"
    assert cli("explain --shape 9,32,64 --config pins.yaml --json").json["chosen_by"] == "the heuristics"


def test_tune_pins_the_fastest_correct_candidate_and_keeps_the_file(cli, monkeypatch):
    def broken(_):
        raise Unsupported("out of registers")

    def sleep(seconds):
        return lambda _: time.sleep(seconds)

    tampers = {
        "slow": sleep(0.05),
        "wrong": spoil_one_element,
        "broken": broken,
        "good": sleep(0.005),
        "unseen": broken,
    }
    exact = set()

    def build(problem, device, knobs):
        if problem.operation != "forward":
            return Tampered.build(problem, device, {})
        exact.add(problem.exact)
        return Tampered(problem, device, tampers[knobs["kind"]])

    monkeypatch.setattr(reference, "KNOBS", {"kind": tuple(tampers)})
    monkeypatch.setattr(
        reference, "candidates", lambda _, __, pin=None: [pin] if pin else [{"kind": k} for k in tampers]
    )
    monkeypatch.setattr(reference, "build", build)
    own = "version: 1\nexact: true  # mine\n"
    Path("pins.yaml").write_text(own)
    (result,) = cli("tune --shape 8,32,64 -o pins.yaml --candidates 4 --json").json["results"]
    dropped = {trial["knobs"]["kind"]: trial["dropped"] for trial in result["trials"]}
    assert dropped["slow"] is dropped["good"] is None
    assert "D is wrong in 1 of 256 places" in dropped["wrong"] and "out of registers" in dropped["broken"]
    assert "4 of its 5" in result["notes"]["reference"] and exact == {True}
    assert Path("pins.yaml").read_text().startswith(own)
    assert cli("explain --shape 8,32,64 --config pins.yaml --json").json["plan"] == {"kind": "good"}


def test_an_interrupted_tune_keeps_the_rules_so_far(cli, monkeypatch):
    def interrupt_the_second_shape(tensors):
        if len(tensors["a"]) == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(reference, "build", lambda *asked: Tampered(*asked[:2], interrupt_the_second_shape))
    assert cli("tune --shape 8,32,64 --shape 9,32,64 -o pins.yaml") == (130, "", "interrupted\n")
    assert [rule["match"]["m"] for rule in yaml.safe_load(Path("pins.yaml").read_text())["rules"]] == [8]


def test_check_runs_every_variant_and_says_why_other_engines_declined(cli, monkeypatch):
    monkeypatch.setenv("CUDNN_SRELU_ENGINE", "triton")
    outcome = cli("check --json")
    report = outcome.json
    assert outcome.status == 0 and report["ok"] and report["machine"]["cudnn_srelu"] == cudnn_srelu.__version__
    assert [each["engine"] for each in report["results"] if each["status"] == "ok"] == ["reference"] * len(
        check.WORKLOADS
    )
    assert all(each["reason"] for each in report["results"] if each["engine"] != "reference")


def test_check_fails_on_one_wrong_element_and_when_nothing_ran(cli, monkeypatch):
    monkeypatch.setattr(check, "WORKLOADS", [Workload("nvfp4", 8, 32, 64)])
    monkeypatch.setattr(reference, "build", lambda *asked: Tampered(*asked[:2], spoil_one_element))
    wrong, idle = cli("check"), cli("check --engine hopper")
    assert wrong.status == 1 and "reference FAILED nvfp4 8×32×64: Mismatch: D is wrong in 1 of" in wrong.out
    assert idle.status == 1 and "nothing was checked" in idle.err


def test_every_path_may_begin_with_a_tilde(cli, monkeypatch, tmp_path):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(cudnn_srelu, "install", lambda: None)
    save_file({"x": torch.ones(3, 32), "weight": torch.ones(8, 32)}, home / "layer")
    (home / "program.py").write_text("print('ran')")

    assert cli("tune --shape 8,32,64 --output=~/pins.yaml").status == 0
    assert f"{home}/pins.yaml" in cli("explain --shape 8,32,64 --config=~/pins.yaml").out
    assert cli("bench --suite quantize --format mxfp8 --shape 8,32,64 --seconds 0 --output=~/bench.json").status == 0
    assert cli("demo --input=~/layer --json").json["m"] == 3
    assert cli("run ~/program.py").out == "ran\n"
    assert sorted(os.listdir(home)) == [".pins.yaml.lock", "bench.json", "layer", "pins.yaml", "program.py"]
    assert cli("tune --shape 8,32,64 --output=~no-such-user/x").err.endswith("its folder does not exist\n")
