"""The way of every call: layouts → a cached, validated and planned call → allocate → launch.

The warm path is a few microseconds of Python, so it is written flat.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cudnn_srelu import planning
from cudnn_srelu.api.overlap import overlap_check
from cudnn_srelu.api.spellings import check_tensor, stream_handle
from cudnn_srelu.api.validation import Contract, Geometry, Layout, Layouts, describe, refuse
from cudnn_srelu.device import Device, describe_device
from cudnn_srelu.formats import E2M1
from cudnn_srelu.planning import Selection, settings
from cudnn_srelu.problem import Problem, Tensors

CACHE_SIZE = 4096
_VARIANTS = 16

Given = Sequence[Any]  # a tensor or None for each of an entry's `given`
Wanted = tuple[torch.dtype | None, ...]  # a dtype or None for each of an entry's `allocated`
Signature = tuple[Any, ...]  # for each given tensor, its Layout less the name
Matcher = Callable[..., bool]
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
Launch = tuple[Problem, Device, Selection]

_OUTPUTS = ("c", "d", "d_col", "sfd", "sfd_col", "amax", "dprob")
_address_of = torch.Tensor.data_ptr
_allocate_on_this_gpu: Allocator | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


@dataclass(frozen=True, eq=False)
class Entry:
    """A public entry point. `given` and `allocated` map the names that its errors use to fields of `Tensors`;
    the operands come first.

    `rules(layouts, *options)` checks dtypes and options, and returns the Contract. The layouts of allocated
    outputs have no shape yet.
    """

    given: Mapping[str, str]
    allocated: Mapping[str, str]
    required: Sequence[str]  # fields
    rules: Callable[..., Contract]

    def layouts(self, signature: Signature) -> dict[str, Layout]:
        layouts: dict[str, Layout] = {}
        for (name, role), facts in zip(self.given.items(), signature, strict=True):
            if facts is not None:
                if role in layouts:
                    raise ValueError(f"{layouts[role].name} and {name} were both given; a call takes only one of them")
                layouts[role] = Layout(name, tuple(facts[0]), *facts[1:])
        for name, role in self.given.items():
            if role in self.required and role not in layouts:
                refuse(name, None, "a torch tensor")
        return layouts

    def lay_out(self, given: Layouts, wanted: Wanted, options: Sequence[Any]) -> tuple[Geometry, dict[str, Layout]]:
        """The sizes, and the outputs to allocate."""
        shapeless = {
            role: Layout(name, (), (), dtype, given["a"].device)
            for (name, role), dtype in zip(self.allocated.items(), wanted, strict=True)
            if dtype is not None
        }
        geometry = Geometry(self.rules({**given, **shapeless}, *options), given)
        return geometry, {
            role: geometry.output(role, each.name, each.dtype, each.device) for role, each in shapeless.items()
        }

    def check_tensors(self, given: Given) -> None:
        for name, value in zip(self.given, given, strict=True):
            if value is not None:
                check_tensor(name, value)


class Described(NamedTuple):
    """A validated call."""

    problem: Problem
    device: Device
    torch_device: torch.device
    outputs: list[Any]  # the shape, strides and dtype of each `allocated`, or None
    check_overlap: Callable[[Sequence[int]], None] | None  # of the addresses of the tensors that are present
    arrange: Callable[[list[Any]], tuple[Any, ...]]  # from [*present, *allocated, None] to Tensors' order


class Intercepted(Exception):
    """Carries the problem and the device out of a call that `intercepting` stopped."""


intercepting = ContextVar("intercepting", default=False)
_records: dict[int, list[Launch]] = {}


@contextlib.contextmanager
def record() -> Iterator[list[Launch]]:
    """Collect `(problem, device, selection)` for each launch inside the block, from any thread.

    A problem with an empty D reaches no engine, and so is not listed.
    """
    launches: list[Launch] = []
    _records[id(launches)] = launches
    try:
        yield launches
    finally:
        del _records[id(launches)]


def signature_of(given: Given) -> Signature:
    return tuple(t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in given)


def validate(entry: Entry, signature: Signature, wanted: Wanted, options: Sequence[Any]) -> Described:
    given = entry.layouts(signature)
    torch_device = given["a"].device
    geometry, outputs = entry.lay_out(given, wanted, options)
    problem = describe(geometry, {**given, **outputs})
    used = {role: i for i, role in enumerate(given) if getattr(problem, role) is not None}
    checked = [layout if role in used else None for role, layout in given.items()]
    written = [used[role] for role in _OUTPUTS if role in used]
    used |= {role: len(given) + i for i, role in enumerate(entry.allocated.values()) if role in outputs}
    return Described(
        problem,
        describe_device(torch_device),
        torch_device,
        [outputs[role][1:4] if role in outputs else None for role in entry.allocated.values()],
        overlap_check(checked, written),
        operator.itemgetter(*(used.get(role, -1) for role in Tensors._fields)),
    )


def select(problem: Problem, device: Device) -> Selection:
    if 0 in (problem.m, problem.n, problem.l):
        return _NO_ENGINE
    with torch.cuda.device(device.index) if device.is_gpu else contextlib.nullcontext():
        return planning.select(problem, device)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _variants(*key: Hashable) -> list[tuple[Matcher, Described, Selection]]:
    """The prepared calls that agree in all that is quick to hash. Their matchers tell them apart."""
    return []


def _matcher(tensors: Sequence[torch.Tensor]) -> Matcher:
    """Tests whether other tensors have the same shapes, strides, dtypes and devices. It keeps no tensor."""
    # torch's own test is four times as fast as Python's, but private.
    if guards := getattr(torch._C._dynamo.guards, "TensorGuards", None):
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    signature = signature_of(tensors)
    return lambda *others: signature_of(others) == signature


def run(entry: Entry, given: Given, wanted: Wanted, options: tuple[Any, ...], alpha: float, stream: Any) -> list[Any]:
    """Launch one call, and return the outputs that it allocated."""
    present = [tensor for tensor in given if tensor is not None]
    try:
        addresses = list(map(_address_of, present))
        misaligned = functools.reduce(operator.or_, addresses) % 16 and tuple(each % 16 for each in addresses)
        kinds = tuple(map(type, given))
        variants = _variants(entry, wanted, options, settings(), kinds, misaligned, present[0].shape, present[1].shape)
    except (TypeError, IndexError, RuntimeError):
        entry.check_tensors(given)
        validate(entry, signature_of(given), wanted, options)
        # A valid call gets here only with a list for a tuple, which cannot be hashed.
        if frozen(options) == options:
            raise
        return run(entry, given, wanted, frozen(options), alpha, stream)
    if intercepting.get():
        raise Intercepted(*validate(entry, signature_of(given), wanted, options)[:2])
    for variant in variants:
        if variant[0](*present):
            break
    else:
        entry.check_tensors(given)
        call = validate(entry, signature_of(given), wanted, options)
        variant = (_matcher(present), call, select(call.problem, call.device))
        variants[:] = [variant, *variants[: _VARIANTS - 1]]
    _, (problem, device, torch_device, layouts, check_overlap, arrange), selection = variant
    if check_overlap is not None:
        check_overlap(addresses)
    handle = _current_handle(device.index, torch_device, stream)
    if handle is None:
        with _switched_to(torch_device, stream):
            return run(entry, given, wanted, options, alpha, None)
    allocate = _allocator(device, torch_device)
    outputs: list[Any] = layouts and [layout and allocate(*layout) for layout in layouts]
    tensors = tuple.__new__(Tensors, arrange([*present, *outputs, None]))
    _enqueue(problem, device, allocate, selection, tensors, alpha, handle)
    return outputs


def _allocator(device: Device, torch_device: torch.device) -> Allocator:
    """Inductor's own takes half the time, but goes past torch's modes and its deterministic filling."""
    is_watched = torch._C._is_torch_function_mode_enabled() or torch._C._get_deterministic_algorithms()
    if device.index is None or is_watched or _allocate_on_this_gpu is None:
        return functools.partial(_allocate, torch_device)
    return _allocate_on_this_gpu


def _allocate(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if dtype is E2M1.dtype:  # in deterministic mode torch fills what it allocates, and it cannot fill FP4
        return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device).view(dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def frozen(options: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(option) if isinstance(option, list) else option for option in options)


def launch(problem: Problem, tensors: Tensors, alpha: float = 1.0, stream: Any = None) -> None:
    """Run a problem that is already described on the best engine. Nothing is validated."""
    torch_device = tensors.a.device
    device = describe_device(torch_device)
    handle = _current_handle(device.index, torch_device, stream)
    if handle is None:
        with _switched_to(torch_device, stream):
            launch(problem, tensors, alpha)
    else:
        _enqueue(problem, device, _allocator(device, torch_device), select(problem, device), tensors, alpha, handle)


def _enqueue(
    problem: Problem,
    device: Device,
    allocate: Allocator,
    selection: Selection,
    tensors: Tensors,
    alpha: float,
    handle: int,
) -> None:
    plan = selection.plan
    size = plan.workspace_size
    plan.launch(tensors, alpha, allocate((size,), (1,), torch.uint8) if size else None, handle)
    if _records and selection is not _NO_ENGINE:
        for launches in list(_records.values()):
            launches.append((problem, device, selection))


def _current_handle(index: int | None, device: torch.device, stream: Any) -> int | None:
    """The handle of `stream` if it and the device are the current ones; otherwise None."""
    wanted = None if stream is None else stream_handle(stream, device)
    if index is None:
        return 0
    # The public forms of these two take microseconds.
    if torch._C._cuda_getDevice() != index:
        return None
    current = torch._C._cuda_getCurrentRawStream(index)
    return current if wanted is None or wanted == current else None


@contextlib.contextmanager
def _switched_to(device: torch.device, stream: Any) -> Iterator[None]:
    if stream is not None and not isinstance(stream, torch.cuda.Stream):
        handle = stream_handle(stream, device)
        stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield


class _EmptyPlan:
    """An empty D leaves only the reductions over it to write."""

    workspace_size = 0

    def launch(self, tensors: Tensors, alpha: float, workspace: torch.Tensor | None, stream: int) -> None:
        for reduction in (tensors.amax, tensors.dprob):
            if reduction is not None:
                reduction.detach().zero_()


_NO_ENGINE = Selection("none", {}, _EmptyPlan())
