"""Compiles a kernel from a description of its arguments, with no tensor and no GPU.

Arguments are trees of tuples. A `Pointer`, `TensorMap`, `Scalar`, `Count` or int is passed at run time; any other leaf,
`constexpr(int)` included, is compiled in. Triton keeps the binaries on disk for later processes.
"""

import contextlib
import copy
import functools
import hashlib
import re
from collections import namedtuple
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cudnn_srelu import kernels
from cudnn_srelu.jit import compile_queue, failures, switches
from cudnn_srelu.locks import ForkSafeLock
from cudnn_srelu.problem.counts import Count, most


@dataclass(frozen=True)
class Scalar:
    """Stands for one of a call's scalars, which is passed as fp32."""

    name: str


@dataclass(frozen=True)
class Pointer:
    tensor: str  # the name of one of a call's tensors
    dtype: str  # as Triton spells it
    alignment: int = 16
    offset: int = 0


@dataclass(frozen=True)
class TensorMap:
    """Describes a row-major matrix to TMA, which fills a box with zeros where it leaves the matrix."""

    base: Pointer
    shape: tuple[Count | int, int]
    pitch: int
    box: tuple[int, int]
    layout: object = None  # in shared memory; Gluon only
    declared_rows: int | None = None  # of a box, to the compiler, which takes only powers of two; TMA takes any


@dataclass(frozen=True)
class Multiple:
    """A run-time int that the compiler may take to be a multiple of `of`, which lets it vectorize."""

    value: int
    of: int


@dataclass(frozen=True)
class Launch:
    kernel: Any
    blocks: Count | int
    arguments: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    most_on_an_sm: int | None = None  # blocks; a limit spreads them evenly even where they start as SMs come free
    cluster: int = 1  # consecutive blocks that run at the same time, and reach each other's shared memory

    @functools.cached_property
    def _parts(self) -> tuple[tuple[Any, ...], list[Any]]:
        """Returns all that is compiled in, which is the binary's key, and the arguments that are passed."""
        compiled: list[Any] = [self.kernel, *self.options.items()]
        passed: list[Any] = []
        _take_apart(self.arguments, compiled, passed)
        return tuple(compiled), passed


Argument = Pointer | TensorMap | Scalar | Multiple | Count | int | object


def hinted(value: int, up_to: int = 16) -> Multiple | int:
    """Tells the compiler which power of two divides a fixed size or stride. Each hint is another binary."""
    return next((Multiple(value, of) for of in (32, 16, 8, 4, 2) if of <= up_to and value % of == 0), value)


def integer_type(value: int) -> str:
    return "i32" if abs(value) < 2**31 else "i64"


# What a binary knows of each kind of argument that is passed. These are tuples, so no constant equals one.
_COMPILED_IN: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    Pointer: lambda leaf: ("*", leaf.dtype, leaf.alignment),
    TensorMap: lambda leaf: (_signature(leaf),),
    Scalar: lambda leaf: ("fp32",),
    Multiple: lambda leaf: (integer_type(leaf.value), leaf.of),
    Count: lambda leaf: (integer_type(leaf.most),),
    int: lambda leaf: (integer_type(leaf),),
}


def _is_passed(leaf: object) -> bool:
    return type(leaf) in _COMPILED_IN


def _take_apart(tree: tuple[Any, ...], compiled: list[Any], passed: list[Any]) -> None:
    """Sorts the leaves into `compiled` and `passed`. Every new plan waits for this, so it is one flat pass."""
    compiled += type(tree), len(tree)
    for leaf in tree:
        if (describe := _COMPILED_IN.get(type(leaf))) is not None:
            compiled.append(describe(leaf))
            passed.append(leaf)
        elif isinstance(leaf, tuple):
            _take_apart(leaf, compiled, passed)
        else:
            compiled.append(leaf.value if type(leaf) is tl.constexpr else leaf)


def _leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(tree, tuple):
        for index, branch in enumerate(tree):
            yield from _leaves(branch, (*path, index))
    else:
        yield path, tree


@functools.cache
def _sealed_type(named: Any) -> Any:
    return namedtuple(named.__name__, (*named._fields, "seal"))


def sealed(tree: Any) -> Any:
    """Ends each tuple with a constant, without which Triton 3.6 forgets the constants of the tuples inside it."""
    if not isinstance(tree, tuple):
        return tree
    branches = (*map(sealed, tree), True)
    return _sealed_type(type(tree))(*branches) if hasattr(tree, "_fields") else branches


def passed_arguments(launch: Launch) -> list[Argument]:
    return launch._parts[1]


def _signature(tree: Any) -> Any:
    if isinstance(tree, tuple):
        branches = [_signature(branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
    if isinstance(tree, Pointer):
        return f"*{tree.dtype}"
    if isinstance(tree, TensorMap):
        layout = "" if tree.layout is None else f",{tree.layout!r}"
        return f"tensordesc<{tree.base.dtype}{[tree.declared_rows or tree.box[0], tree.box[1]]}{layout}>"
    if isinstance(tree, Scalar):
        return "fp32"
    if _is_passed(tree):
        return integer_type(tree.value if isinstance(tree, Multiple) else most(tree))
    return "constexpr"


_compiling = ForkSafeLock()


def compile_kernel(launch: Launch, arch: int) -> Any:
    """Returns a launch's binary. Raises `Unsupported` if Triton cannot compile it, or `Postponed` if it is queued."""
    key = arch, launch._parts[0]
    if (binary := compile_queue.binaries.get(key)) is None:
        if not compile_queue.may_build.get():
            raise compile_queue.Postponed(key)
        with _compiling:
            if (binary := compile_queue.binaries.get(key)) is None:
                binary = compile_queue.binaries[key] = _compile(key, launch, arch)
    return binary


def _source(key: Hashable, launch: Launch) -> Any:
    arguments = tuple(map(sealed, launch.arguments))
    constants, hints = {}, {}
    for path, leaf in _leaves(arguments):
        if not _is_passed(leaf):
            constants[path] = leaf.value if isinstance(leaf, tl.constexpr) else leaf
        elif isinstance(leaf, Pointer | Multiple):
            hints[path] = [["tt.divisibility", leaf.alignment if isinstance(leaf, Pointer) else leaf.of]]
    signature = dict(zip(launch.kernel.arg_names, _signature(arguments), strict=True))
    source = _source_type(launch.kernel)(launch.kernel, signature, constants, hints)
    # Triton's own key depends on what the process has compiled before, so later ones would miss.
    source.hash = lambda: hashlib.sha256(f"{_kernel_sources()}{key!r}".encode()).hexdigest()
    return source


def _compile(key: Hashable, launch: Launch, arch: int) -> Any:
    later = compile_queue.current.get()
    if later is not None and key in later.waiting:
        raise compile_queue.Postponed(key)
    source = _source(key, launch)
    options = {"enable_fp_fusion": True, **launch.options}  # Triton 3.9 warns that its default will change
    run = functools.partial(_run_triton, arch=arch, options=options)
    if later is not None and key not in later.tried:
        compilation = compile_queue.Compilation(
            source.name, functools.partial(run, copy.copy(source)), source.fn.is_gluon()
        )

        def postpone(*_: object) -> NoReturn:
            later.waiting[key] = compilation
            raise compile_queue.Postponed(key)

        source.make_ir = postpone  # Triton's first step after a miss in its disk cache
    with failures.explained(source.name, arch):
        binary = run(source)
    failures.check_whole(binary)
    switches.dump_sass(binary, arch)
    return binary


def _run_triton(source: Any, arch: int, options: dict[str, Any]) -> Any:
    """Compiles a kernel or finds it on disk. The launcher reads its PTX, so TRITON_STORE_BINARY_ONLY is set aside."""
    knobs = triton.knobs.compilation
    with contextlib.ExitStack() as stack:
        if knobs.store_binary_only:
            stack.enter_context(knobs.scope())
            knobs.store_binary_only = False
        return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


@functools.cache
def _kernel_sources() -> str:
    files = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _source_type(kernel: Any) -> Any:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


@functools.cache
def parameter_count(binary: Any) -> int:
    """Counts the compiled entry point's parameters, among them the pointers to scratch memory that Triton adds."""
    ptx = binary.asm["ptx"]
    start = ptx.index(".entry")
    return len(re.findall(r"\.param\b", ptx[start : ptx.index(")", start)]))
