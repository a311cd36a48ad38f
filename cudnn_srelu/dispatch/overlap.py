"""Refusing outputs that share memory, exactly: views that interleave without touching are fine."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np

from cudnn_srelu.dispatch.geometry import Layout


def overlap_check(layouts: Sequence[Layout | None], outputs: Sequence[int]) -> Callable[[Sequence[int]], None] | None:
    """Returns a check of the addresses of tensors with these layouts. Those at the `outputs` are written.

    All that layouts alone decide is done now: an output that overlaps itself is refused at once.
    """
    occupied = {i: layout for i, layout in enumerate(layouts) if layout and 0 not in layout.shape}
    written = [i for i in outputs if i in occupied]
    for i in written:
        _check_distinct_elements(occupied[i])
    spans = {i: _span(layout) for i, layout in occupied.items()}
    pairs = [(i, j, -spans[j], spans[i]) for i in written for j in spans if j < i or j not in written]
    passed: Sequence[int] = ()

    def check(addresses: Sequence[int]) -> None:
        nonlocal passed
        if addresses == passed:
            return
        for i, j, low, high in pairs:
            if low < addresses[j] - addresses[i] < high:
                output, other = occupied[i], occupied[j]
                if np.shares_memory(_phantom(output, addresses[i]), _phantom(other, addresses[j])):
                    raise ValueError(f"{output.name} overlaps {other.name}; an output needs memory of its own")
        passed = addresses

    return check if pairs else None


def _check_distinct_elements(layout: Layout) -> None:
    # Two indices that meet differ first along some axis, and can be shifted so that one is 0 there.
    for axis, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        inner, strides = layout.shape[axis + 1 :], layout.strides[axis:]
        first, rest = (layout._replace(shape=(count, *inner), strides=strides) for count in (1, size - 1))
        if np.shares_memory(_phantom(first, 0), _phantom(rest, stride * layout.dtype.itemsize)):
            raise ValueError(
                f"{layout.name} overlaps itself, with shape {layout.shape} and strides {layout.strides}; "
                "each element of an output needs memory of its own"
            )


def _span(layout: Layout) -> int:
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    return (last + 1) * layout.dtype.itemsize


def _phantom(layout: Layout, address: int) -> np.ndarray:
    """Returns an array over memory that the host may not own. It must never be read."""
    itemsize = layout.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address + 16, True),  # NumPy takes address 0 for no memory
        "typestr": f"|V{itemsize}",
        "shape": layout.shape,
        "strides": tuple(stride * itemsize for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
