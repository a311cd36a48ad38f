"""Each command once, on few enough kernels to stay short."""

import sys
from pathlib import Path

import pytest
import torch
from cli_support import command_line

import cudnn_srelu
from cudnn_srelu.measure import check, timing
from cudnn_srelu.measure.workload import Workload

pytestmark = pytest.mark.gpu

SHAPE = "--shape 16,1024,1024"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    yield from command_line(capsys, monkeypatch, tmp_path, gpu=True)


def test_demo_on_a_gpu(cli):
    report = cli("demo --json").json
    assert report["engine"] != "reference" and 0 < report["error"] < 2**-7 and report["microseconds"] > 0


def test_run_uses_the_engine_that_explain_names(cli, monkeypatch):
    Path("main.py").write_text(
        "import cudnn, torch\n"
        "from cudnn_srelu.dispatch.observers import record\n"
        "from cudnn_srelu.measure.inputs import Inputs, Workload\n"
        "inputs = Inputs(Workload('nvfp4', 16, 1024, 1024), torch.device('cuda'))\n"
        "with record() as launches:\n"
        "    cudnn.gemm_srelu_wrapper_sm100(**inputs.wrapper_call(inputs.b).keywords)\n"
        "print(launches[0][2].engine, dict(launches[0][2].knobs))"
    )
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        ran = cli("run main.py").out
    finally:
        cudnn_srelu.uninstall()
    told = cli(f"explain {SHAPE} --json").json
    assert ran == f"{told['engine']} {told['plan']}\n" and told["device"]["index"] is not None


def test_tune_on_a_gpu(cli):
    (result,) = cli(f"tune {SHAPE} --candidates 1 -o pins.yaml --json").json["results"]
    assert len(result["trials"]) >= 2 and [trial["dropped"] for trial in result["trials"] if trial["dropped"]] == []
    assert torch.cuda.get_device_name() in result["rule"]["tuned_on"]["gpu"]
    told = cli(f"explain {SHAPE} --config pins.yaml --json").json
    assert (told["engine"], told["plan"]) == (result["rule"]["engine"], result["rule"]["knobs"])
    assert told["chosen_by"] == "the rule at pins.yaml:3"


def test_check_on_a_gpu(cli, monkeypatch):
    monkeypatch.setattr(check, "WORKLOADS", [Workload("nvfp4", 16, 1024, 1024)])
    report = cli("check --json").json
    assert report["ok"], report["results"]
    assert {"triton", "cudnn_expanded"} <= {each["engine"] for each in report["results"] if each["status"] == "ok"}


def test_bench_on_a_gpu(cli):
    rows = cli("bench --suite table,quantize,host --format nvfp4 --shape 16,4096,4096 --seconds 0 --json").json["rows"]
    assert [row["failed"] for row in rows] == [{}] * 4
    assert {"ours", "cublas", "bare_cublas"} <= set(rows[0]["microseconds"])


def test_bench_of_whole_layers_on_a_gpu(cli):
    (row,) = cli("bench --layer 1024,1024 --tokens 16 --seconds 0 --json").json["rows"]
    assert not row["failed"] and {"ours", "ours_fp8", "bf16"} <= set(row["microseconds"])
    assert row["details"]["eager_microseconds"]["ours"] >= row["details"]["host_microseconds"]["ours"] > 0


def test_a_recording_replays_on_the_gpu_alone():
    device, host_calls = torch.device("cuda"), []
    x = torch.ones(8, device=device)
    recording = timing.Recording([lambda: host_calls.append(1) or 2 * x] * 3, device)
    captured = len(host_calls)
    x.fill_(3)
    assert timing.time_in_turn({"double": recording}, seconds=0)["double"] > 0
    assert recording.result.tolist() == [6] * 8 and len(host_calls) == captured and len(recording) % 3 == 0
    assert timing.cold_copies(1 << 20, device) << 20 >= 2 * torch.cuda.get_device_properties(device).L2_cache_size
