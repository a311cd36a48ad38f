"""The cold path: `validate` makes a call's Problem, and `plan` adds all that a warm call needs."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from cudnn_srelu import compat, planning
from cudnn_srelu.dispatch import observers
from cudnn_srelu.dispatch.entry import Call
from cudnn_srelu.dispatch.geometry import Geometry, Layout, Layouts
from cudnn_srelu.dispatch.overlap import overlap_check
from cudnn_srelu.dispatch.spellings import check_tensor
from cudnn_srelu.dispatch.validation import describe, row_axis
from cudnn_srelu.errors import RefusedAtLaunch
from cudnn_srelu.formats import ceil_div
from cudnn_srelu.planning import Selection
from cudnn_srelu.problem import CPU, ROLES, Device, Problem, Scalars, Tensors, describe_device
from cudnn_srelu.problem.counts import as_function, count_over

_accepts_meta = ContextVar("accepts_meta", default=False)


Pick = Callable[[Sequence[int]], tuple[int, ...]]


class Validated(NamedTuple):
    problem: Problem
    device: Device
    geometry: Geometry
    given: Layouts
    outputs: Layouts
    check_overlap: Callable[[Sequence[int]], None] | None  # of the addresses of the given tensors


def given_layouts(call: Call) -> dict[str, Layout]:
    """With their alignment. Refuses whatever is not an ordinary tensor with memory behind it."""
    names = call.entry.names(call.options)
    for role, value in call.tensors.items():
        if value is not None:
            check_tensor(names[role], value)
    return {
        role: layout._replace(misalignment=call.tensors[role].data_ptr() % 16)
        for role, layout in call.layouts().items()
    }


def validate(call: Call, given: Layouts) -> Validated:
    geometry, outputs = call.lay_out(given)
    problem = describe(geometry, {**given, **outputs})
    used = [layout if getattr(problem, role) else None for role, layout in given.items()]
    written = [index for index, role in enumerate(given) if ROLES[role].written and used[index]]
    where = given["a"].device
    device = CPU if where.type == "meta" and _accepts_meta.get() else describe_device(where)
    return Validated(problem, device, geometry, given, outputs, overlap_check(used, written))


@contextlib.contextmanager
def accepting_meta_tensors() -> Iterator[None]:
    """For a dry run that wants only a call's Problem, which is the same on every device."""
    token = _accepts_meta.set(True)
    try:
        yield
    finally:
        _accepts_meta.reset(token)


def select(problem: Problem, device: Device) -> Selection:
    if 0 in (problem.m, problem.n, problem.l):
        return Selection(_NO_ENGINE, {}, _EmptyPlan(problem), range(problem.m, problem.m + 1))
    with torch.cuda.device(device.index) if device.is_gpu else contextlib.nullcontext():
        return planning.select(problem, device)


@dataclass(slots=True)
class Planned:
    """A problem and the plan that runs it, which gives way to the next one if it is refused."""

    problem: Problem
    device: Device
    selection: Selection

    def launch(self, tensors: Tensors, scalars: Scalars, allocate: compat.Allocator, stream: int) -> None:
        selection = self.selection
        size = selection.plan.workspace_size
        try:
            selection.plan.launch(tensors, scalars, allocate((size,), (1,), torch.uint8) if size else None, stream)
        except RefusedAtLaunch as refusal:
            self.selection = planning.select_again(self.problem, self.device, selection, refusal)
            self.launch(tensors, scalars, allocate, stream)
            return
        if observers.records and selection.engine != _NO_ENGINE:
            observers.report(observers.Launched(replace(self.problem, m=scalars["m"]), self.device, selection))


class Prepared(NamedTuple):
    """Serves every call whose tensors it matches, and whose row count is one of `row_counts`."""

    matches: Callable[..., bool]
    row_counts: range
    # If there are several counts: each other tensor that has an axis of rows, that axis, and the rows in one step.
    row_axes: tuple[tuple[str, int, int], ...]
    lay_out_outputs: Callable[[int], Any]  # each one's role, shape and strides, for a row count
    check_overlap: Callable[[Sequence[int]], None] | None
    torch_device: torch.device
    device_index: int | None
    planned: Planned
    pick: Pick | None  # from the addresses of the given tensors, the outputs and the workspace


def address_picker(plan: Any, names: Sequence[str]) -> Pick | None:
    """For a plan of our own kernels, which needs only addresses: from those of `names` and the workspace, its own."""
    wanted = getattr(plan, "tensor_names", None)
    return operator.itemgetter(*map(names.index, wanted), -1) if wanted else None


def with_rows(validated: Validated, m: int) -> dict[str, Layout]:
    """The given tensors' layouts if they had `m` rows."""
    layouts = dict(validated.given)
    for role, layout in validated.given.items():
        if found := row_axis(validated.geometry, role, layout):
            (axis, step), shape = found, layout.shape
            layouts[role] = layout._replace(shape=(*shape[:axis], ceil_div(m, step), *shape[axis + 1 :]))
    return layouts


def plan(call: Call, validated: Validated) -> Prepared:
    problem, device, geometry, given, outputs, check_overlap = validated
    selection = select(problem, device)
    axes = {role: axis for role, layout in given.items() if (axis := row_axis(geometry, role, layout))}
    # A warm call finds its count on A's first axis, and the overlap check is made for one count.
    shares = check_overlap is None and axes["a"] == (0, 1) and len(selection.row_counts) > 1
    row_counts, axes = (selection.row_counts, axes) if shares else (range(problem.m, problem.m + 1), {})
    # Scales grow by whole panels, and most ranges lie within one.
    first, last = row_counts[0], row_counts[-1]
    axes = {role: (axis, step) for role, (axis, step) in axes.items() if ceil_div(first, step) != ceil_div(last, step)}

    shapes, strides = [], []
    for role, layout in given.items():
        free = axes[role][0] if role in axes else None
        shapes.append([None if axis == free else size for axis, size in enumerate(layout.shape)])
        strides.append(layout.used_strides)
    sizes = {**geometry.sizes, "M": count_over(row_counts)}
    allocated = {role: geometry.output(role, layout, sizes) for role, layout in outputs.items()}
    lay_out = as_function(tuple((role, layout.shape, layout.strides) for role, layout in allocated.items()))
    return Prepared(
        compat.layout_matcher([call.tensors[role] for role in given], shapes, strides),
        row_counts,
        tuple((role, *axis) for role, axis in axes.items() if role != "a"),
        functools.lru_cache(maxsize=8)(lay_out),
        check_overlap,
        given["a"].device,
        device.index,
        Planned(problem, device, selection),
        address_picker(selection.plan, [*given, *outputs]),
    )


_NO_ENGINE = "none"


@dataclass(frozen=True)
class _EmptyPlan:
    """An empty D leaves only the reductions over it to write."""

    problem: Problem
    workspace_size: int = 0
    row_counts: range = range(0)

    def launch(self, tensors: Tensors, scalars: Scalars, workspace: torch.Tensor | None, stream: int) -> None:
        for role in self.problem.roles:
            if ROLES[role].written and ROLES[role].kind == "vector":
                tensors[role].detach().zero_()
