"""The tools that time the Hopper kernel's tactics and judge the cost model by them."""

import pytest

from benchmarks.cost_model import check, timings
from benchmarks.cost_model.cases import FITTED, HELD_OUT, LayerCase
from benchmarks.cost_model.sweep import list_trials
from cudnn_srelu.measure.bench.layer_shapes import MODELS
from cudnn_srelu.problem import KNOWN_GPUS

H100 = KNOWN_GPUS[90]
EXPERTS = LayerCase(MODELS["nemotron_3_nano"], "nvfp4", 512, allow_fp8=False)


def made_up_sweep(up, down):
    """Takes the ratios of the model's choice and of one rival, for each GEMM. A choice's may be None: not timed."""
    chosen, *others = list_trials([EXPERTS], H100)[EXPERTS]
    rivals = [next(each[gemm] for each in others if each[gemm][:-1] != chosen[gemm][:-1]) for gemm in (0, 1)]
    ratios = [
        {tactic: values for tactic, values in zip(tactics, given, strict=True) if values}
        for *tactics, given in zip(chosen, rivals, (up, down), strict=True)
    ]
    return timings.Sweep(H100, {"triton": "3.6.0"}, {str(EXPERTS): timings.Timing(tuple(rivals), [300, 350], ratios)})


def test_no_held_out_weight_has_the_shape_of_a_fitted_one():
    def shapes(cases):
        sizes = (
            (case.shape.hidden, case.shape.intermediate)
            if isinstance(case, LayerCase)
            else (case.workload.k, case.workload.n)
            for case in cases
        )
        return set(map(frozenset, sizes))

    assert not shapes(FITTED) & shapes(HELD_OUT)


def test_a_layer_loses_what_both_of_its_gemms_lose():
    verdict = check.judge(EXPERTS, made_up_sweep(up=([1.02, 1.06], [1, 1]), down=([0.99, 0.97], [1, 1])))
    assert verdict.is_timed
    assert (verdict.loss, verdict.change) == pytest.approx((1.02 / 0.98 - 1, 0.03))


def test_a_choice_that_was_not_timed_is_told_apart():
    assert not check.judge(EXPERTS, made_up_sweep(up=(None, [1, 1]), down=([1, 1], [1, 1]))).is_timed


def test_a_sweep_is_read_as_it_was_written_unless_it_is_newer(tmp_path):
    sweep, path = made_up_sweep(up=([1.025, 1.5], [1, 1]), down=([0.9, 0.875], [1, 1])), tmp_path / "timings.json"
    timings.write(sweep, path)
    assert timings.read(path) == sweep
    path.write_bytes(path.read_bytes().replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(ValueError, match="has version 2"):
        timings.read(path)
