"""The examples, run small on the CPU."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch

from cudnn_srelu.nn import SquaredReluMLP

EXAMPLES = Path(__file__).parents[3] / "examples"
SMALL_MLP = "--hidden 128 --intermediate 320 --tokens 1 16 --jobs 0"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr("cudnn_srelu.measure.machine.local_device", lambda: torch.device("cpu"))

    def run(name, options, output):
        runpy.run_path(str(EXAMPLES / name))["main"]([*options.split(), "--output", str(output)])
        return json.loads(output.with_suffix(".json").read_text())

    return run


def test_nemotron_mlp(example, tmp_path, capsys):
    rows = example("nemotron_mlp.py", SMALL_MLP, tmp_path / "result.json")["rows"]
    assert len({(row["tokens"], row["format"], row["activations"]) for row in rows}) == 8
    assert all(row["kernel_error"] < 2**-6 < row["distance_from_bf16"] < 0.5 for row in rows)
    assert "speed-up" in capsys.readouterr().out


def test_nemotron_mlp_reports_no_time_for_a_wrong_result(example, tmp_path, monkeypatch):
    forward = SquaredReluMLP.forward
    monkeypatch.setattr(SquaredReluMLP, "forward", lambda self, x: forward(self, x) * 1.05)
    with pytest.raises(SystemExit, match="wrong result"):
        example("nemotron_mlp.py", SMALL_MLP, tmp_path / "result.json")
    assert not (tmp_path / "result.json").exists()


def test_train_language_model(example, tmp_path):
    pytest.importorskip("matplotlib")
    from pydoc_data.topics import topics

    (tmp_path / "text").write_bytes(topics["compound"].encode()[:8000])
    options = f"--steps 40 --batch 8 --context 16 --width 64 --layers 1 --jobs 0 --text {tmp_path / 'text'}"
    result = example("train_language_model.py", options, tmp_path / "loss.png")
    plain, ours = result["losses"]["bf16"], result["losses"]["mxfp8"]
    assert ours != plain and ours == pytest.approx(plain, rel=0.02) and ours[-1] < math.log(256) - 1.5
    perplexities = [row["perplexity"] for row in result["rows"]]
    assert len(set(perplexities)) == 8 and perplexities == pytest.approx([perplexities[0]] * 8, rel=0.2)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
