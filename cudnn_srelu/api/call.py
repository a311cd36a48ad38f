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
from cudnn_srelu.api.overlap import OverlapCheck
from cudnn_srelu.api.spellings import check_tensor, stream_handle
from cudnn_srelu.api.validation import Contract, Geometry, Layout, Layouts, describe, refuse
from cudnn_srelu.device import Device, describe_device
from cudnn_srelu.engines import Plan
from cudnn_srelu.planning import Selection, settings
from cudnn_srelu.problem import Problem, Tensors

CACHE_SIZE = 4096

Given = Sequence[Any]  # a tensor or None for each of an entry's `given`
Wanted = tuple[torch.dtype | None, ...]  # a dtype or None for each of an entry's `allocated`
Signature = tuple[Any, ...]  # for each given tensor, its Layout less the name
Launch = tuple[Problem, Device, Selection]

_OUTPUTS = ("c", "d", "d_col", "sfd", "sfd_col", "amax", "dprob")


@dataclass(frozen=True, eq=False)
class Entry:
    """A public entry point. `given` and `allocated` map the names that its errors use to fields of `Tensors`.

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
    outputs: list[tuple[Any, Any, torch.dtype] | None]  # the shape, strides and dtype of each `allocated`
    check_overlap: OverlapCheck | None
    arrange: Callable[[tuple[Any, ...]], tuple[Any, ...]]  # from (*given, *allocated, None) to Tensors' order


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
    return tuple([t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in given])


def addresses_of(given: Given) -> list[int]:
    return [0 if t is None else t.data_ptr() for t in given]


def validate(entry: Entry, signature: Signature, wanted: Wanted, options: Sequence[Any]) -> Described:
    given = entry.layouts(signature)
    torch_device = given["a"].device
    geometry, outputs = entry.lay_out(given, wanted, options)
    problem = describe(geometry, {**given, **outputs})
    slots = [
        role if present is not None and getattr(problem, role) else None
        for role, present in zip([*entry.given.values(), *entry.allocated.values()], [*signature, *wanted], strict=True)
    ]
    given_slots = slots[: len(signature)]
    written = [i for i, role in enumerate(given_slots) if role in _OUTPUTS]
    return Described(
        problem,
        describe_device(torch_device),
        torch_device,
        [outputs[role][1:4] if role in outputs else None for role in entry.allocated.values()],
        OverlapCheck([given[role] if role else None for role in given_slots], written) if written else None,
        operator.itemgetter(*(slots.index(role) if role in slots else -1 for role in Tensors._fields)),
    )


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(
    entry: Entry, signature: Signature, wanted: Wanted, options: tuple[Any, ...], settings: Hashable
) -> tuple[Described, Selection]:
    call = validate(entry, signature, wanted, options)
    return call, select(call.problem, call.device)


def select(problem: Problem, device: Device) -> Selection:
    if 0 in (problem.m, problem.n, problem.l):
        return _NO_ENGINE
    with torch.cuda.device(device.index) if device.is_gpu else contextlib.nullcontext():
        return planning.select(problem, device)


def run(entry: Entry, given: Given, wanted: Wanted, options: tuple[Any, ...], alpha: float, stream: Any) -> list[Any]:
    """Launch one call, and return the outputs that it allocated."""
    try:
        signature = signature_of(given)
    except (AttributeError, TypeError, RuntimeError):
        entry.check_tensors(given)
        raise
    if intercepting.get():
        raise Intercepted(*validate(entry, signature, wanted, options)[:2])
    try:
        call, selection = _prepared(entry, signature, wanted, options, settings())
    except TypeError:
        # An option that cannot be hashed: a list stands for a tuple, and validation refuses the rest.
        validate(entry, signature, wanted, options)
        options = tuple(tuple(option) if isinstance(option, list) else option for option in options)
        call, selection = _prepared(entry, signature, wanted, options, settings())
    problem, device, torch_device, layouts, check_overlap, arrange = call
    if check_overlap is not None:
        check_overlap(addresses_of(given))
    handle = _current_handle(device.index, torch_device, stream)
    if handle is None:
        with _switched_to(torch_device, stream):
            return run(entry, given, wanted, options, alpha, None)
    outputs = [
        layout and torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=torch_device) for layout in layouts
    ]
    tensors = tuple.__new__(Tensors, arrange((*given, *outputs, None)))
    _enqueue(problem, device, torch_device, selection, tensors, alpha, handle)
    return outputs


def launch(problem: Problem, tensors: Tensors, alpha: float = 1.0, stream: Any = None) -> None:
    """Run a problem that is already described on the best engine. Nothing is validated."""
    torch_device = tensors.a.device
    device = describe_device(torch_device)
    handle = _current_handle(device.index, torch_device, stream)
    if handle is None:
        with _switched_to(torch_device, stream):
            launch(problem, tensors, alpha)
    else:
        _enqueue(problem, device, torch_device, select(problem, device), tensors, alpha, handle)


def _enqueue(
    problem: Problem,
    device: Device,
    torch_device: torch.device,
    selection: Selection,
    tensors: Tensors,
    alpha: float,
    handle: int,
) -> None:
    plan = selection.plan
    size = plan.workspace_size
    plan.launch(tensors, alpha, torch.empty(size, dtype=torch.uint8, device=torch_device) if size else None, handle)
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


class _EmptyPlan(Plan):
    """An empty D leaves only the reductions over it to write."""

    workspace_size = 0

    def launch(self, tensors: Tensors, alpha: float, workspace: torch.Tensor | None, stream: int) -> None:
        for reduction in (tensors.amax, tensors.dprob):
            if reduction is not None:
                reduction.detach().zero_()


_NO_ENGINE = Selection("none", {}, _EmptyPlan())
