"""The pool of worker processes, and where it must work."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent import futures

import pytest

from cudnn_srelu.jit import workers
from cudnn_srelu.jit.workers import Workers


def outcomes(*tasks, patience=60):
    with Workers(len(tasks), inherit=tasks) as pool:
        return dict(pool.attempt_all(range(len(tasks)), patience))


def test_tasks_that_cannot_be_pickled_run_even_for_a_daemonic_process(tmp_path):
    def compile_in_a_daemon():
        assert outcomes(lambda: (tmp_path / "binary").touch(), lambda: 1 / 0) == {
            0: None,
            1: "ZeroDivisionError: division by zero",
        }
        assert multiprocessing.current_process().daemon

    daemon = multiprocessing.get_context("fork").Process(target=compile_in_a_daemon, daemon=True)
    daemon.start()
    daemon.join()
    assert daemon.exitcode == 0 and (tmp_path / "binary").exists()


@pytest.mark.parametrize(("task", "message"), [(lambda: os._exit(1), "a worker died"), (signal.pause, "a worker hung")])
def test_a_lost_worker_is_an_error_and_none_is_left_behind(task, message, monkeypatch):
    pids, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: pids.append(fork()) or pids[-1])
    with pytest.raises(ChildProcessError, match=message):
        outcomes(task, signal.pause, patience=0.2 if task is signal.pause else 60)
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


AWKWARD_PROGRAM = """
import os, signal, sys, threading, time
from cudnn_srelu.jit.workers import Workers

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
sys.stdin = os.fdopen(os.pipe()[0])
threading.Thread(target=sys.stdin.readline, daemon=True).start()
time.sleep(0.1)
with Workers(1, inherit=[int]) as pool:
    print(list(pool.attempt_all([0], 20)), flush=True)
with Workers(2, inherit=[lambda: os.kill(os.getppid(), signal.SIGKILL) or signal.pause()]) as pool:
    list(pool.attempt_all([0], 20))
"""


def test_a_program_with_no_guard_that_reads_its_input_gets_workers_which_end_when_it_is_killed(tmp_path):
    (tmp_path / "program.py").write_text(AWKWARD_PROGRAM)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # This waits for the end of standard error, which any worker that is left would hold open.
    done = subprocess.run([sys.executable, tmp_path / "program.py"], env=environment, capture_output=True, timeout=120)
    assert (done.stdout, done.returncode) == (b"[(0, None)]\n", -signal.SIGKILL), done.stderr


def test_a_worker_that_is_still_starting_leaves_the_interrupt_to_its_parent():
    with Workers(1) as pool:
        result = pool.submit(os.getpid)
        (worker,) = pool._processes
        while not result.done():
            os.kill(worker, signal.SIGINT)
            futures.wait([result], 0.05)
        assert result.result() == worker
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(workers, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert workers.usable_cores() == cores
