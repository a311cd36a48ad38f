"""Runs a command beside a stand-in for NVIDIA's driver, so that cuDNN plans, compiles and executes with no GPU.

cuDNN opens libcuda even to plan for a described device. Under the stand-in its heuristics, support checks and NVRTC
are the real ones. The plain stand-in then fails to load the finished kernel. The willing one loads it, so that the
checks of `execute` run too, and counts launches in place of making them. Never mix either with a real driver.
"""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

SUPPORT = Path(__file__).parent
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
AGREES = "(void) { return 0; }"
WILLING_ANSWERS = {
    **dict.fromkeys(("cuCtxGetCurrent", "cuCtxPopCurrent", "cuCtxPushCurrent", "cuStreamGetCtx"), AGREES),
    **dict.fromkeys(("cuKernelSetAttribute", "cuLibraryUnload"), AGREES),
    **dict.fromkeys(("cuLaunchKernel", "cuLaunchKernelEx"), "(void) { launches++; return 0; }"),
    "cuDriverGetVersion": "(int *version) { *version = 13000; return 0; }",
    "cuCtxGetLimit": "(long *limit) { *limit = 0; return 0; }",
    "cuDeviceGet": "(int *device, int ordinal) { *device = ordinal; return 0; }",
    "cuDeviceGetCount": "(int *count) { *count = 1; return 0; }",
    "cuKernelGetAttribute": "(int *value) { *value = 0; return 0; }",
    "cuKernelGetFunction": "(void **function, void *kernel) { *function = kernel; return 0; }",
    "cuLibraryGetKernel": "(void **kernel, void *library) { *kernel = library; return 0; }",
    "cuLibraryLoadData": "(void **library) { *library = &launches; return 0; }",
}
# What the frontend asks of the CUDA runtime while it executes.
WILLING_RUNTIME = """
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { *status = 0; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
const char *cudaGetErrorString(int error) { return "the stand-in runtime failed"; }
"""


@functools.cache
def _stand_in_folder(willing):
    folder = tempfile.mkdtemp(prefix="stand-in-driver-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    names = [prefix + rest for prefix, rests in ENTRY_POINTS.items() for rest in rests.split()]
    answers = dict.fromkeys(names, f"(void) {{ return {CUDA_ERROR_STUB_LIBRARY}; }}")
    answers |= WILLING_ANSWERS if willing else {}
    driver = "int launches;\n" + "".join(f"int {name}{body}\n" for name, body in answers.items())
    for library, source in (("libcuda.so.1", driver), ("runtime.so", WILLING_RUNTIME)):
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", f"{folder}/{library}", "-"]
        subprocess.run(command, input=source, text=True, check=True)
    return folder


def run_beside_stand_in(command, *, willing=False, env=None, timeout=600, **options):
    """`subprocess.run` with captured text. The child can import the package and the tests' helpers."""
    env, folder = {**os.environ, **(env or {})}, _stand_in_folder(willing)
    first = {"LD_LIBRARY_PATH": [folder], "PYTHONPATH": [str(SUPPORT.parents[2]), str(SUPPORT.parent), str(SUPPORT)]}
    for name, folders in first.items():
        env[name] = os.pathsep.join(filter(None, [*folders, env.get(name)]))
    if willing:
        env["CUDNN_FRONTEND_CUDART_LIB_NAME"] = f"{folder}/runtime.so"
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)
