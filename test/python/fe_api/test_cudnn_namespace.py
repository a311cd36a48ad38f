"""`install` and `uninstall`, in either order of imports."""

import subprocess
import sys

import torch

import cudnn_srelu

NAMES = ["GemmSreluSm100", "gemm_srelu_wrapper_sm100", "GemmDsreluSm100", "gemm_dsrelu_wrapper_sm100"]

OURS_FIRST = f"""
import sys, torch, cudnn_srelu
assert "cudnn" not in sys.modules, "importing the package imported cudnn"
cudnn_srelu.install()
assert not torch.cuda.is_initialized(), "the package initialized CUDA"
from cudnn import pygraph, {", ".join(NAMES)}
assert all(globals()[name] is getattr(cudnn_srelu, name) for name in {NAMES})
"""


def test_install_before_cudnn_is_imported(pytestconfig):
    command = [sys.executable, "-c", OURS_FIRST]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


def test_install_after_cudnn_is_imported_and_uninstall():
    import cudnn

    before = dict(vars(cudnn))
    try:
        cudnn_srelu.install()
        cudnn_srelu.install()
        assert all(getattr(cudnn, name) is getattr(cudnn_srelu, name) for name in NAMES)
        if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 10:
            assert cudnn.grouped_gemm_srelu_wrapper_sm100 is cudnn_srelu.grouped_gemm_srelu_wrapper_sm100
    finally:
        cudnn_srelu.uninstall()
    assert vars(cudnn) == before
