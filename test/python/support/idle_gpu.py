"""The CPU as a GPU whose launches do nothing, for tests of what gets compiled and planned."""

import contextlib
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import triton
from emulator import standing_for

from cudnn_srelu.jit import compile_queue, compiler, launcher
from cudnn_srelu.problem import KNOWN_GPUS


def absent_gpu(arch, name):
    return replace(KNOWN_GPUS[arch], name=name, sm_count=2)


@contextlib.contextmanager
def idle_gpu(monkeypatch, tmp_path, arch=90):
    """With a compiler whose binaries are files that name the process that wrote them."""

    def compile(source, **_):
        file = tmp_path / source.hash()
        if not file.exists():
            if "make_ir" in vars(source):
                source.make_ir()
            file.write_text(str(os.getpid()))
        return SimpleNamespace(kernel=b"code", asm={"ptx": "code"}, metadata=SimpleNamespace(shared=0))

    def load(launch, device):
        binary = compiler.compile_kernel(launch, device.arch)
        return SimpleNamespace(binary=binary, arguments=compiler.passed_arguments(launch))

    monkeypatch.setattr(triton, "compile", compile)
    monkeypatch.setattr(compile_queue, "binaries", {})
    monkeypatch.setattr(launcher, "LoadedKernel", load)
    monkeypatch.setattr(launcher.KernelPlan, "launch_at", lambda *_: None)
    with standing_for(absent_gpu(arch, f"an idle SM{arch} for {tmp_path.name}")):
        yield


@contextlib.contextmanager
def plans_made():
    made, build = [], launcher.KernelPlan.__init__

    def counted(plan, *arguments):
        build(plan, *arguments)
        made.append(plan.row_counts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher.KernelPlan, "__init__", counted)
        yield made
