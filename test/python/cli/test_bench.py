import functools
import json
import multiprocessing
import os
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch
from cli_support import Tampered, command_line, spoil_one_element

from cudnn_srelu.cli.output import ProgressBars
from cudnn_srelu.engines import reference
from cudnn_srelu.measure import timing, workers
from cudnn_srelu.measure.bench import peers, suites
from cudnn_srelu.measure.bench.limits import Limits
from cudnn_srelu.measure.inputs import problem_of

SMALL = "--shape 8,32,64,2 --format mxfp8 --seconds 0"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(suites, "_SWEPT_ROWS", (1, 16))
    yield from command_line(capsys, monkeypatch, tmp_path)


def test_every_suite_is_timed_checked_saved_and_reported(cli, capsys, monkeypatch):
    outcome = cli(f"bench --suite all {SMALL} -o results.json")
    report = json.loads(Path("results.json").read_text())
    assert outcome.status == 0 and (report["version"], report["complete"]) == (2, True)
    assert {row["suite"] for row in report["rows"]} == set(suites.SUITES)
    assert "Skipped humming: " in outcome.out
    row = report["rows"][0]
    assert set(row["error"]) == {"ours", "cublas"} and row["engine"] == "reference"
    assert row["speedup"] == {
        name: row["microseconds"][name] / row["microseconds"]["ours"] for name in ("cublas", "bare_cublas")
    }
    assert row["limit"]["flops"] == 2 * 8 * 32 * 64 * 2

    script = Path(__file__).parents[3] / "benchmarks" / "report.py"
    monkeypatch.setattr(sys, "argv", [str(script), "results.json", "--plot", "speedup.svg"])
    runpy.run_path(str(script), run_name="__main__")
    assert f"| mxfp8 8×32×64×2 | reference | {row['microseconds']['ours']:.1f} |" in capsys.readouterr().out
    assert "cudnn_srelu, MXFP8, allow_fp8" in Path("speedup.svg").read_text()
    report["rows"] = [row for row in report["rows"] if row["suite"] == "sweep"]
    runpy.run_path(str(script))["plot"]([report], Path("speedup.svg"))
    assert "MXFP8 32 × 64, over bf16 cuBLAS" in Path("speedup.svg").read_text()


def test_the_scaled_mm_peer_takes_both_kinds_of_scale(cli):
    rows = cli("bench --suite fp8 --shape 8,32,64 --seconds 0 --json").json["rows"]
    assert [(row["workload"]["per_channel"], row["error"]["scaled_mm"] < 2**-6) for row in rows] == [
        (False, True),
        (True, True),
    ]


def test_every_default_row_is_a_valid_call():
    cases = {name: list(suite([], [])) for name, suite in suites.SUITES.items()}
    assert len(cases["table"]) == 33
    assert all(case.compilations() for each in cases.values() for case in each)
    assert all(problem_of(case.workload).n for name in cases.keys() - suites.LAYER_SUITES for case in cases[name])
    assert sum(map(bool, cases["grouped"][-1].workload.row_counts())) <= 48


def test_a_wrong_result_or_a_failing_peer_costs_only_its_own_cell(cli, monkeypatch):
    def tamper(tensors):
        if len(tensors["a"]) == 1:
            spoil_one_element(tensors)

    def wrong_peer(operands):
        return [lambda gemm=gemm: gemm().flip(1) for gemm in peers._cublas(operands)]

    monkeypatch.setattr(reference, "build", lambda *asked: Tampered(*asked[:2], tamper))
    monkeypatch.setattr(peers, "_humming", wrong_peer)
    outcome = cli(f"bench --suite sweep {SMALL} --json")
    first, second = outcome.json["rows"]
    assert outcome.status == 1 and "2 of 2 rows had a failure" in outcome.err
    assert (set(first["failed"]), set(first["microseconds"])) == ({"ours", "humming"}, {"cublas", "bare_cublas"})
    assert (set(second["failed"]), set(second["speedup"])) == ({"humming"}, {"cublas", "bare_cublas"})


def test_a_run_that_is_cut_off_keeps_its_rows(cli, monkeypatch):
    def tamper(tensors):
        if len(tensors["a"]) == 16:
            raise KeyboardInterrupt

    monkeypatch.setattr(reference, "build", lambda *asked: Tampered(*asked[:2], tamper))
    assert cli(f"bench --suite sweep {SMALL} -o results.json").status == 130
    report = json.loads(Path("results.json").read_text())
    assert not report["complete"] and [row["workload"]["m"] for row in report["rows"]] == [1]


def test_a_forced_engine_that_cannot_run_fails_its_row(cli):
    outcome = cli(f"bench {SMALL} --engine hopper")
    assert outcome.status == 1 and "FAILED mxfp8 8×32×64×2, ours: Unsupported: the engine hopper" in outcome.out
    assert "CUDNN_SRELU_ENGINE" not in os.environ


def test_the_nearer_limit_counts():
    limits = Limits(copy_tb_per_s=4, bf16_tflops=500, fp8_tflops=1000)
    shares = [
        limits.share(20, 40_000_000, flops, fp8) for flops, fp8 in ((10**9, False), (10**10, False), (16 * 10**9, True))
    ]
    assert [(each["bound"], each["share"]) for each in shares] == [
        ("copy", 0.5),
        ("bf16 matmul", 1),
        ("fp8 matmul", 0.8),
    ]


def test_recordings_take_turns_and_medians_are_for_one_call(monkeypatch):
    clock, order = [0.0], []

    def call(name, seconds):
        order.append(name)
        clock[0] += seconds * (100 if len(order) == 10 else 1)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    calls = {"a": [functools.partial(call, "a", 1e-3)] * 2, "b": [functools.partial(call, "b", 3e-3)]}
    recordings = {name: timing.Recording(each, torch.device("cpu")) for name, each in calls.items()}
    assert timing.time_in_turn(recordings, seconds=0.05) == pytest.approx({"a": 1000, "b": 3000})
    assert "".join(order) == "aab" * 12


@pytest.fixture
def forked_workers(monkeypatch):
    """A spawned worker takes seconds to import torch."""
    if torch.cuda.is_available():
        pytest.skip("CUDA does not survive a fork")
    fork = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: fork)


def test_warming_runs_every_task_whichever_fail(forked_workers, tmp_path):
    paths = [tmp_path / "a", tmp_path / "absent" / "b", tmp_path / "c", tmp_path / "d"]
    workers.warm_caches([path.touch for path in paths], 2, ProgressBars())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d"]


def test_a_worker_that_dies_or_hangs_is_replaced(forked_workers, monkeypatch):
    with workers.Isolated(needed=True) as worker:
        first = worker.run(os.getpid)
        assert worker.run(os.getpid) == first != os.getpid()
        with pytest.raises(ChildProcessError, match="died"):
            worker.run(os._exit, 1)
        with monkeypatch.context() as patch, pytest.raises(ChildProcessError, match="no result"):
            patch.setattr(workers, "PATIENCE", 0.1)
            worker.run(time.sleep, 600)
        assert worker.run(os.getpid) != first
    assert not multiprocessing.active_children()
