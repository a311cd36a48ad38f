"""`install` and `uninstall`, against a lazy stand-in for the frontend and against the real one."""

import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import cudnn_srelu

DENSE = ["GemmSreluSm100", "gemm_srelu_wrapper_sm100", "GemmDsreluSm100", "gemm_dsrelu_wrapper_sm100"]
GROUPED = [
    "GroupedGemmSreluSm100",
    "grouped_gemm_srelu_wrapper_sm100",
    "GroupedGemmDsreluSm100",
    "grouped_gemm_dsrelu_wrapper_sm100",
]


@pytest.fixture
def cudnn(monkeypatch):
    """Like the frontend, it loads a name on first use and then keeps it."""
    module = ModuleType("cudnn")
    module.loaded = []

    def load(name):
        if name not in (*DENSE, *GROUPED, "other"):
            raise AttributeError(name)
        module.loaded.append(name)
        setattr(module, name, f"NVIDIA's {name}")
        return vars(module)[name]

    module.__getattr__ = load
    monkeypatch.setitem(sys.modules, "cudnn", module)
    yield module
    cudnn_srelu.uninstall()


def pretend_gpus(monkeypatch, majors):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(majors))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (majors[index], 0))


@pytest.mark.parametrize("used_before", [[], [*DENSE[:2], *GROUPED[1:]]], ids=["untouched", "used"])
def test_uninstall_restores_the_module_however_often_it_was_installed(cudnn, used_before):
    for name in used_before:
        getattr(cudnn, name)
    before = dict(vars(cudnn))
    cudnn_srelu.install()
    cudnn_srelu.install()
    assert [getattr(cudnn, name) for name in DENSE] == [getattr(cudnn_srelu, name) for name in DENSE]
    cudnn_srelu.uninstall()
    cudnn_srelu.uninstall()
    assert vars(cudnn) == before
    assert cudnn.loaded == used_before
    assert cudnn.GemmSreluSm100 == "NVIDIA's GemmSreluSm100"


def test_other_names_are_left_to_the_frontend(cudnn):
    cudnn_srelu.install()
    assert cudnn.other == "NVIDIA's other"
    assert not hasattr(cudnn, "missing")


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize(
    ("majors", "ours"), [([], True), ([8], True), ([9], True), ([12], True), ([10, 9], True), ([10, 10], False)]
)
def test_the_grouped_names_are_replaced_only_where_nvidias_refuse(cudnn, monkeypatch, majors, ours, used_before):
    for name in GROUPED if used_before else ():
        getattr(cudnn, name)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: pytest.fail("install asked about the GPUs"))
    cudnn_srelu.install()
    pretend_gpus(monkeypatch, majors)
    nvidias = [f"NVIDIA's {name}" for name in GROUPED]
    assert [getattr(cudnn, name) for name in GROUPED] == (
        [getattr(cudnn_srelu, name) for name in GROUPED] if ours else nvidias
    )
    cudnn_srelu.uninstall()
    assert [getattr(cudnn, name) for name in GROUPED] == nvidias


@pytest.mark.parametrize("imports", ["cudnn, cudnn_srelu", "cudnn_srelu"])
def test_the_real_frontend_in_either_order(imports):
    script = f"""
import {imports}
import sys, torch

assert "GemmSreluSm100" not in vars(sys.modules.get("cudnn", sys))
cudnn_srelu.install()
assert not torch.cuda.is_initialized()
from cudnn import {", ".join(DENSE)}, pygraph
for name in {DENSE}:
    assert globals()[name] is getattr(cudnn_srelu, name)
cudnn_srelu.uninstall()
import cudnn
assert not set({DENSE}) & set(vars(cudnn))
assert cudnn.__getattr__.__module__ == "cudnn"
assert not any("cutedsl" in module and "srelu" in module for module in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(cudnn_srelu.__file__).parent.parent, check=True)
