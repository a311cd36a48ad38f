"""Loading and launching through the real cuda-bindings, beside a stand-in for the driver of two GPUs."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from cudnn_srelu.jit import driver
from cudnn_srelu.jit.compiler import Pointer
from cudnn_srelu.jit.launcher import KernelPlan
from cudnn_srelu.kernels import jobs
from cudnn_srelu.lowering.launches import job, run_together
from cudnn_srelu.problem import KNOWN_GPUS


def test_only_a_launch_gives_a_thread_another_context(tmp_path):
    source = Path(__file__).with_name("two_gpus.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "two.so", source], check=True
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "LD_PRELOAD": str(tmp_path / "two.so")}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def context():
    driver.library().cuCtxGetCurrent(ctypes.byref(current := ctypes.c_long()))
    return current.value


def counter(name):
    return ctypes.c_int.in_dll(driver.library(), name).value


def prepared(index):
    launch = run_together([job(jobs.clear, 1, Pointer("target", "i32"), 5, 1)])
    plan = KernelPlan([launch], 0, replace(KNOWN_GPUS[90], index=index))
    plan.get_ready()
    return plan


def beside_two_gpus():
    first = prepared(0)
    assert (first.launches[0].function, context()) == (100, 0)
    first.launch_at((256, 0), {}, 0)
    assert context() == 100

    second = prepared(1)
    assert (second.launches[0].function, context()) == (101, 100)
    cubin = second.launches[0].binary.kernel
    with pytest.raises(RuntimeError, match=r"could not find absent: it was refused \(500\)"):
        driver.load_kernel(cubin, "absent", 0, 1)
    assert context() == 100
    assert (driver.load_kernel(cubin, "run_jobs", 200_000, 0), counter("shared_memory")) == (100, 200_000)

    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(second.launch_at, (256, 0), {}, 0).result()
    first.launch_at((512, 0), {}, 0)
    assert (counter("launches"), context(), driver.version()) == (3, 100, 13000)


if __name__ == "__main__":
    beside_two_gpus()
