"""The warm path: check that a call is like the one that was prepared, allocate, launch.

Between two layers of a model the host's caches go cold, and each Python function that a call reaches costs it
microseconds. So this is one flat function, for which all that follows from the shapes is worked out beforehand.
"""

from collections.abc import Callable
from math import gcd
from typing import Any

import torch
from torch import uint8

from cudnn_srelu import compat
from cudnn_srelu.dispatch.arguments import FREED_BELOW
from cudnn_srelu.dispatch.entry import Call, Shape
from cudnn_srelu.dispatch.observers import recorders
from cudnn_srelu.dispatch.prepared import Prepared
from cudnn_srelu.dispatch.streams import current_handle, switched_to
from cudnn_srelu.formats import ceil_div
from cudnn_srelu.formats.memory import check_memory

Made = dict[str, torch.Tensor]  # The outputs that a call allocated, by name.
Launcher = Callable[[tuple[Any, ...], Call | None], Made | None]  # It returns None for tensors that it does not match.

_address_of = torch.Tensor.data_ptr


def launcher(prepared: Prepared, shape: Shape) -> Launcher:
    """Returns the warm path of the calls whose first tensor has this shape. It keeps no tensor."""
    validated, counts, rows, matches, row_axes, misalignments, planned, pick = prepared
    m = rows(shape) if len(counts) > 1 else counts[0]
    row_sizes = [(position, axis, ceil_div(m, step)) for position, axis, step in row_axes]
    outputs, constants = list(validated.outputs(shape).items()), {"m": m, **validated.scalars}
    device, flattens, check_overlap = validated.device, validated.flattened, validated.check_overlap
    index = planned.device.index if planned else None
    plan: Any = planned and planned.selection.plan
    scratch = plan.workspace_size if pick else 0

    def launch(tensors: tuple[Any, ...], call: Call | None) -> Made | None:
        if not matches(*tensors) or (flattens and not tensors[0].is_contiguous()):
            return None
        for position, axis, size in row_sizes:
            if tensors[position].shape[axis] != size:
                return None
        try:
            addresses = [*map(_address_of, tensors)]
        except RuntimeError:
            return None  # A tensor has no memory of its own, and validation will name it.
        if (gcd(16, *addresses) < 16 and [each % 16 for each in addresses]) != misalignments:
            return None
        if planned is None:
            return {}
        if min(addresses) < FREED_BELOW:
            for layout, tensor in zip(validated.given.values(), tensors, strict=True):
                check_memory(layout.name, tensor)
        if check_overlap is not None:
            check_overlap(tuple(addresses))

        stream, scalars = None, constants
        if call is not None:
            stream, scalars = call.stream, {**constants, **call.scalars}
        if stream is None and index is not None and compat.current_device() == index:
            handle = compat.current_stream(index)
        elif (handle := current_handle(index, device, stream)) is None:
            with switched_to(device, stream):
                return launcher(prepared, shape)(tensors, call and call._replace(stream=None))

        allocate, made = compat.allocator(device, index), {}
        for name, (sizes, strides, dtype) in outputs:
            made[name] = output = allocate(sizes, strides, dtype)
            addresses.append(_address_of(output))
        if pick is None:
            planned.launch(dict(zip(validated.given, tensors, strict=True)) | made, scalars, allocate, handle)
            return made
        if scratch and allocate is compat.empty_on_gpu:  # Nothing watches, so the workspace need not be a tensor.
            addresses.append(compat.raw_alloc(scratch, handle))
            try:
                plan.launch_at(pick(addresses), scalars, handle)
            finally:
                compat.raw_delete(addresses[-1])
        else:
            workspace = allocate((scratch,), (1,), uint8) if scratch else None
            addresses.append(0 if workspace is None else _address_of(workspace))
            plan.launch_at(pick(addresses), scalars, handle)
        if recorders:
            planned.report(m)
        return made

    return launch
