"""Files that users have stored, which must stay readable: samples are never edited. Release 0.1 wrote version_1."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cudnn_srelu import engine_config, explain, gemm_srelu, gemm_srelu_wrapper_sm100, quantize
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.planning.config.schema import read_config
from cudnn_srelu.planning.config.tuning_file import add_rule

SAMPLES = Path(__file__).with_name("version_1")


def test_an_engine_config():
    config = read_config(SAMPLES / "pins.yaml")
    hopper, triton, cudnn, _ = config.rules
    assert config.exact
    assert hopper.knobs == {"method": "decode", "tile_m": 16, "tile_n": 64, "chunk": 256, "splits": 2}
    assert triton.knobs == {"operands": "streamed", "tile_m": 32, "tile_n": 64}
    assert (triton.match["arch"], triton.match["m"]) == ({"sm80", "sm89"}, range(1, 17))
    assert cudnn.knobs == {"engine_id": 9, "KERNEL_CFG": 4, "exact_shape": True}
    assert (cudnn.cudnn_version, cudnn.fallback) == ("9.29", True)

    x = torch.ones(2, 32, dtype=torch.bfloat16)
    with engine_config(SAMPLES / "pins.yaml"):
        explanation = explain(gemm_srelu, x, quantize(x, "mxfp4"), activation=None, out_dtype=torch.float32)
    assert explanation.chosen_by.endswith("pins.yaml:16")


def test_a_tuning_file_is_obeyed_and_tuned_again(tmp_path):
    path = Path(shutil.copyfile(SAMPLES / "tuned.yaml", tmp_path / "tuned.yaml"))
    with engine_config(path):
        explanation = explain(gemm_srelu, quantize(torch.ones(8, 64), "mxfp4"), quantize(torch.ones(32, 64), "mxfp4"))
    assert explanation.chosen_by.endswith("tuned.yaml:3")

    (old,) = read_config(path).rules
    add_rule(path, {"match": {key: explanation.problem[key] for key in old.match}, "engine": "triton", "tuned_on": {}})
    assert [rule.engine for rule in read_config(path).rules] == ["triton"]


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("mlp", lambda: SquaredReluMLP(96, 160, format="nvfp4", bias=True, quantize_activations=True)),
        ("master", lambda: SquaredReluMLP(32, 64, format="mxfp8", master_weights=True)),
        ("experts", lambda: SquaredReluExperts(2, 64, 32, format="mxfp4")),
        ("calibrated_experts", lambda: SquaredReluExperts(2, 64, 32, quantize_activations=True)),
        ("../version_2/calibrated_experts", lambda: SquaredReluExperts(2, 64, 32, quantize_activations=True)),
    ],
)
def test_a_modules_state_gives_the_output_that_was_saved_beside_it(name, build):
    state, module = load_file(SAMPLES / f"{name}.safetensors"), build()
    inputs = [state.pop(key) for key in sorted(state) if key.startswith("input")]
    output = state.pop("output")
    module.load_state_dict(state)
    torch.testing.assert_close(module(*inputs), output)


@pytest.mark.parametrize(
    ("name", "kind"), [("mlp", SquaredReluMLP), ("master", SquaredReluMLP), ("experts", SquaredReluExperts)]
)
def test_a_whole_module_gives_the_output_that_was_saved_beside_it(name, kind):
    saved = torch.load(SAMPLES / f"{name}_module.pt", weights_only=False)
    module = saved["module"]
    assert type(module) is kind and kind.__name__ in repr(module)
    module.load_state_dict(module.state_dict())
    torch.testing.assert_close(module(*saved["inputs"]), saved["output"])


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_block_scaled_tensors(version):
    saved = torch.load(SAMPLES.with_name(version) / "block_scaled.pt")
    assert [matrix.format for matrix, _ in saved.values()] == ["nvfp4", "mxfp4", "mxfp8", "mxfp4_16", "mxfp8_e5m2"]
    for matrix, values in saved.values():
        assert torch.equal(matrix.dequantize(), values)


def test_a_wrappers_result():
    saved = torch.load(SAMPLES / "wrapper_result.pt", weights_only=False)
    old, new = saved["result"], gemm_srelu_wrapper_sm100(*saved["arguments"], sf_vec_size=32)
    assert type(old) is type(new) and list(old.keys()) == list(new.keys())
    torch.testing.assert_close(tuple(old), tuple(new))


def test_benchmark_results():
    report = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "report.py"))
    assert "| mxfp4 8×32×64 | reference | 973" in report["markdown"](report["read"](SAMPLES / "bench.json"))
    second_version = report["read"](SAMPLES.with_name("version_4") / "bench.json")
    assert "## layers: Linear 64 → 96" in report["markdown"](second_version)
