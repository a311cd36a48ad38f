"""Runs a command beside a stand-in for NVIDIA's driver, so that cuDNN plans and compiles with no GPU.

cuDNN opens libcuda even to plan for a described device. Under the stand-in its heuristics, support checks and NVRTC
are the real ones; only loading a finished kernel fails. A process must never mix it with a real driver.
"""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
CUDA_ERROR_STUB_LIBRARY = 34
ENTRY_POINTS = {
    "cu": "DriverGetVersion GetErrorName GetErrorString OccupancyMaxPotentialClusterSize StreamGetCtx",
    "cuCtx": "GetCurrent GetLimit PopCurrent PushCurrent",
    "cuDevice": "Get GetCount",
    "cuKernel": "GetAttribute GetFunction SetAttribute",
    "cuLaunch": "CooperativeKernel Kernel KernelEx",
    "cuLibrary": "GetKernel LoadData LoadFromFile Unload",
    "cuLink": "AddData Complete Create Destroy",
}


@functools.cache
def _driver_folder():
    folder = tempfile.mkdtemp(prefix="stand-in-driver-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    names = [prefix + rest for prefix, rests in ENTRY_POINTS.items() for rest in rests.split()]
    source = "\n".join(f"int {name}(void) {{ return {CUDA_ERROR_STUB_LIBRARY}; }}" for name in names)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", f"{folder}/libcuda.so.1", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


def run_beside_stand_in(command, *, env=None, timeout=600, **options):
    """`subprocess.run` with captured text. The child can import the package and the tests' helpers."""
    env = {**os.environ, **(env or {})}
    first = {"LD_LIBRARY_PATH": [_driver_folder()], "PYTHONPATH": [str(ROOT), str(ROOT / "test" / "python")]}
    for name, folders in first.items():
        env[name] = os.pathsep.join(filter(None, [*folders, env.get(name)]))
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)
