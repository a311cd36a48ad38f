"""`bench --run-as`: its errors, its label, and what Humming is told."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from cli_support import command_line

from cudnn_srelu import quantize
from cudnn_srelu.cli import options
from cudnn_srelu.measure import machine
from cudnn_srelu.measure.bench import humming, run
from cudnn_srelu.measure.bench.row import Skipped
from cudnn_srelu.problem import KNOWN_GPUS
from cudnn_srelu.problem.device import RUN_AS_VARIABLE, running_as

H100 = KNOWN_GPUS[90]
SMALL = "bench --format mxfp4 --shape 8,32,64 --seconds 0"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv(RUN_AS_VARIABLE, raising=False)
    yield from command_line(capsys, monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("arch", "status", "message"),
    [("sm88", 2, "sm80"), ("sm80", 1, "--run-as needs a Hopper GPU (sm90) to run sm80's code, and there is no GPU")],
)
def test_what_cannot_be_run_is_refused(cli, arch, status, message):
    outcome = cli(f"{SMALL} --run-as {arch}")
    assert outcome.status == status and message in outcome.err and not outcome.out


def test_the_table_and_the_json_say_what_the_figures_are(cli, monkeypatch):
    assert cli(f"{SMALL} --json").json["run_as"] is None
    for module in (options, run):
        monkeypatch.setattr(module, "describe_hardware", lambda: H100)
    for module in (machine, run):
        monkeypatch.setattr(module, "describe_device", lambda _: running_as(H100, os.environ[RUN_AS_VARIABLE]))
    monkeypatch.setattr(machine, "_driver_version", lambda: "CUDA 13.0")
    report = cli(f"{SMALL} --run-as SM89 --json").json
    assert (report["run_as"]["arch"], report["machine"]["gpu"]) == ("sm89", "NVIDIA H100 running as SM89")
    assert "SM89's code on NVIDIA H100, and are not the speed of an SM89 GPU" in report["run_as"]["note"]
    assert report["run_as"]["note"] in cli(f"{SMALL} --run-as sm89").out
    assert RUN_AS_VARIABLE not in os.environ


class Layer:
    """Has as much of `HummingLayer` as loading MXFP4 weights of 32 by 64 needs."""

    humming_config = None
    weight, weight_scale = torch.empty(32, 32, dtype=torch.uint8), torch.empty(32, 2, dtype=torch.uint8)

    def __init__(self, **_):
        self.to, self.load_from_tensors, self.transform = lambda _: self, lambda _: None, lambda: None


@pytest.fixture
def mock_humming(monkeypatch):
    """Its heuristics answer with the architecture that they are for, and the kind of MMA."""

    def choose(config, **_):
        return {"tiles": tune.get_heuristics_class(device=0), "mma_type": tune.get_default_mma_type(config)}

    tune = SimpleNamespace(
        sm120=SimpleNamespace(),
        heuristics_map={arch: f"sm{arch}" for arch in KNOWN_GPUS},
        get_heuristics_class=lambda device: "sm90",
        get_default_mma_type=lambda _: "wgmma",
        get_heuristics_config=choose,
        _get_heuristics_config=SimpleNamespace(cache_clear=lambda: None),
    )
    config, layer = SimpleNamespace(MmaType=SimpleNamespace(MMA="mma")), SimpleNamespace(HummingLayer=Layer)
    for name, module in {"": SimpleNamespace(tune=tune), ".tune": tune, ".config": config, ".layer": layer}.items():
        monkeypatch.setitem(sys.modules, f"humming{name}", module)
    yield
    humming._choose_kernels_as.cache_clear()


@pytest.mark.parametrize(
    ("arch", "mma_type", "pdl"), [("sm90", "wgmma", True), ("sm89", "mma", False), ("sm120", "mma", True)]
)
def test_humming_takes_that_architectures_kernels(mock_humming, monkeypatch, arch, mma_type, pdl):
    monkeypatch.setattr(humming, "describe_device", lambda _: H100 if arch == "sm90" else running_as(H100, arch))
    weights = quantize(torch.ones(32, 64), "mxfp4")
    assert humming.RepackedWeights(weights).tuning(1, "dense") == {"tiles": arch, "mma_type": mma_type, "use_pdl": pdl}
    if arch != "sm90":
        with pytest.raises(Skipped, match="FP8 tensor cores"):
            humming.RepackedWeights(weights, fp8_input=True)
