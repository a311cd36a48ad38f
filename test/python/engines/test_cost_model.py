"""The Hopper cost model against the committed sweep, and the scripts that time, fit and judge it."""

import statistics

import pytest

from benchmarks.cost_model import check, fit, timings
from benchmarks.cost_model.cases import FITTED, GROUPS, HELD_OUT, LayerCase
from benchmarks.cost_model.sweep import list_trials
from cudnn_srelu.engines.hopper.costs import COSTS
from cudnn_srelu.measure.bench.layer_shapes import MODELS
from cudnn_srelu.problem import KNOWN_GPUS

H100 = KNOWN_GPUS[90]
EXPERTS = LayerCase(MODELS["nemotron_3_nano"], "nvfp4", 512, allow_fp8=False)
# These miss the aims of docs/benchmarks.md, and no other case may.
FAR_FROM_THE_BEST = {
    "nvfp4 MLP 4096 → 21504, 48 tokens, allow_fp8",
    "nvfp4 64 experts 3456 → 1344, top 4, 8 tokens, allow_fp8",
    "fp8 384×14336×5120",
    "nvfp4 MLP 1536 → 6144, 24 tokens",
    "nvfp4 MLP 1536 → 6144, 24 tokens, allow_fp8",
}
BEHIND_THE_INCUMBENT = {
    "nvfp4 MLP 4096 → 21504, 256 tokens, allow_fp8",
    "nvfp4 MLP 2560 → 18432, 700 tokens",
    "mxfp4 MLP 4096 → 5376, 64 tokens, allow_fp8",
    "nvfp4 64 experts 3456 → 1344, top 4, 1000 tokens, allow_fp8",
    "nvfp4 3072×5120×3072",
    "nvfp4 MLP 2560 → 18432, 1536 tokens",
    "nvfp4 MLP 3328 → 26624, 24 tokens, allow_fp8",
    "nvfp4 MLP 3328 → 26624, 32 tokens, allow_fp8",
    "nvfp4 MLP 1536 → 6144, 24 tokens",
    "nvfp4 MLP 1536 → 6144, 24 tokens, allow_fp8",
    "nvfp4 128 experts 2688 → 1856, top 6, 256 tokens",
    "nvfp4 128 experts 2688 → 1856, top 6, 320 tokens",
    "nvfp4 128 experts 2688 → 1856, top 6, 48 tokens, allow_fp8",
    "nvfp4 512 experts 1024 → 2688, top 22, 256 tokens",
    "nvfp4 MLP 4096 → 5376, 192 tokens",
    "nvfp4 Linear 2688 → 10304, 320 tokens",
    "nvfp4 Linear 4096 → 2688, 512 tokens",
    "nvfp4 Linear 4096 → 2688, 384 tokens, allow_fp8",
    "nvfp4 Linear 4096 → 4096, 256 tokens, allow_fp8",
    "nvfp4 Linear 4096 → 6144, 128 tokens, allow_fp8",
}


@pytest.fixture(scope="module")
def sweep():
    return timings.read()


def made_up_sweep(up, down):
    """Takes the ratios of the model's choice and of one rival, for each GEMM. A choice's may be None: not timed."""
    chosen, *others = list_trials([EXPERTS], H100, earlier={}, leading=8)[EXPERTS]
    rivals = [next(each[gemm] for each in others if each[gemm][:-1] != chosen[gemm][:-1]) for gemm in (0, 1)]
    ratios = [
        {tactic: values for tactic, values in zip(tactics, given, strict=True) if values}
        for *tactics, given in zip(chosen, rivals, (up, down), strict=True)
    ]
    return timings.Sweep(H100, {"triton": "3.6.0"}, {str(EXPERTS): timings.Timing(tuple(rivals), [300, 350], ratios)})


def test_the_choices_are_near_the_best_timed_tactics_and_ahead_of_the_incumbents(sweep):
    groups = [check.judge_all(cases, sweep) for cases in GROUPS.values()]
    assert all(statistics.fmean(each.loss for each in verdicts) <= 0.02 for verdicts in groups)
    verdicts = [each for group in groups for each in group]
    assert len(verdicts) == sum(map(len, GROUPS.values())) and all(each.is_timed for each in verdicts)
    assert statistics.fmean(each.change for each in verdicts) < 0
    assert {str(each.case) for each in verdicts if each.loss > 0.08} == FAR_FROM_THE_BEST
    assert {str(each.case) for each in verdicts if each.change > 0.03} == BEHIND_THE_INCUMBENT


def test_every_timed_case_is_in_one_group(sweep):
    names = [str(case) for group in GROUPS.values() for case in group]
    assert len(names) == len(set(names)) and sweep.cases.keys() <= set(names)


def test_the_fit_mends_constants_that_the_check_finds_wrong(sweep):
    cases = [case for case in FITTED if str(case).startswith("nvfp4 MLP 2688 → 3712")]
    wrong = COSTS._replace(hand_in=4 * COSTS.hand_in, add_part=4 * COSTS.add_part)

    def mean_loss(costs):
        return statistics.fmean(each.loss for each in check.judge_all(cases, sweep, costs))

    assert mean_loss(wrong) > 0.02 >= mean_loss(fit.fit(cases, sweep, generations=40, inertia=0, start=wrong))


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
