"""What happens when Triton fails, and the switches for profiling."""

import os
import re
from dataclasses import replace

import pytest
import triton
import triton.language as tl

from cudnn_srelu.errors import Unsupported
from cudnn_srelu.jit import compile_queue, failures
from cudnn_srelu.jit.compiler import Launch, Pointer, compile_kernel, parameter_count
from cudnn_srelu.measure.inputs import problem_of
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning import pinned, select
from cudnn_srelu.problem import KNOWN_GPUS

FEW_ROWS = problem_of(Workload("mxfp8", 5, 1856, 2688, a_dtype="bf16", d_dtype="mxfp8"))


@triton.jit
def store_one(target):
    tl.store(target, 1)


@triton.jit
def needs_sm90(target):
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def has_a_bug(target):
    tl.store(target + tl.arange(0, 3), 1)


def compiled(kernel=store_one, arch=80):
    """As a new process would."""
    compile_queue.binaries.clear()
    return compile_kernel(Launch(kernel, 1, (Pointer("target", "i32"),)), arch)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.setattr(compile_queue, "binaries", {})
    monkeypatch.setattr(failures, "_warned", set())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def new_gpu(request):
    """For which nothing has been planned yet."""
    return replace(KNOWN_GPUS[86], name=request.node.name)


def test_what_ptxas_refuses_is_declined_with_one_warning(cache, recwarn):
    for _ in range(2):
        with pytest.raises(Unsupported, match=r"cannot compile needs_sm90 for SM80 .*sm_90"):
            compiled(needs_sm90)
    assert ["sm_90" in str(each.message) for each in recwarn] == [True]


def test_a_bug_in_a_kernels_source_is_raised(cache):
    with pytest.raises(triton.CompilationError):
        compiled(has_a_bug)


def test_the_next_candidate_runs_when_a_pass_fails(monkeypatch, new_gpu):
    real, failed = triton.compile, []

    def fail_first(source, **options):
        if source.name != "run_jobs" and not failed:
            failed.append(source)
            raise RuntimeError("PassManager::run failed")
        return real(source, **options)

    monkeypatch.setattr(triton, "compile", fail_first)
    with pytest.warns(UserWarning, match=r"cannot compile \w+_gemm for SM86"):
        selection = select(FEW_ROWS, new_gpu)
    assert (selection.engine, selection.knobs) == ("mma", selection.choice.candidates(FEW_ROWS, new_gpu)[1])


def test_a_cache_that_cannot_be_written_is_named(cache, new_gpu):
    cache.touch()  # a file in its place, since root may write to any folder
    with pytest.raises(OSError, match=f"{re.escape(str(cache))}.*TRITON_CACHE_DIR"):
        select(FEW_ROWS, new_gpu)


@pytest.mark.parametrize("name", ["__grp__store_one.json", "store_one.json", "store_one.cubin", "store_one.ptx"])
def test_an_emptied_file_in_the_cache_is_named(cache, name):
    compiled()
    (file,) = cache.glob(f"*/{name}")
    file.write_bytes(b"")
    if name.startswith("__grp__") and failures.triton_version() >= (3, 8):
        assert compiled().kernel and file.read_bytes()  # it mends its own index
        return
    with pytest.raises(OSError, match=f"delete {re.escape(str(file.parent))}, or set TRITON_CACHE_DIR"):
        compiled()


def test_a_cache_for_binaries_only_still_serves_the_launcher(cache, monkeypatch):
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    assert [parameter_count(compiled()) for _ in range(2)] == [3, 3]
    assert triton.knobs.compilation.store_binary_only and os.environ["TRITON_STORE_BINARY_ONLY"] == "1"


@pytest.mark.parametrize("arch", [90, 120])
def test_sass_is_dumped_for_a_kernel_from_the_cache_too(cache, tmp_path, monkeypatch, arch):
    compiled(arch=arch)
    monkeypatch.setenv("CUDNN_SRELU_DUMP_SASS", str(tmp_path / "new folder" / "sass"))
    compiled(arch=arch)
    (file,) = (tmp_path / "new folder" / "sass").iterdir()
    assert file.match(f"store_one.sm{arch}.*.sass")
    assert re.search(rf"(?s)sm_{arch}.*STG.*EXIT", file.read_text())


def test_a_dump_that_cannot_be_written_names_the_variable(cache, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUDNN_SRELU_DUMP_SASS", str(tmp_path / "file"))
    with pytest.raises(OSError, match="CUDNN_SRELU_DUMP_SASS"):
        compiled()


@pytest.mark.parametrize(("value", "lines"), [("1", 1), ("0", 0), ("", 0)])
def test_each_plan_is_printed_once(value, lines, monkeypatch, capsys, new_gpu):
    monkeypatch.setenv("CUDNN_SRELU_PRINT_PLANS", value)
    with pinned("triton", {"operands": "streamed", "tile_m": 32}):
        for _ in range(2):
            select(FEW_ROWS, new_gpu)
    line = "mxfp8 dense srelu M=5 N=1856 K=2688 L=1 on sm86: triton {operands: streamed, tile_m: 32, tile_n: 64}"
    assert capsys.readouterr() == ("", f"cudnn_srelu: {line}\n" * lines)
