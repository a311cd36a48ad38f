"""The warm path: check that a call is like the one that was prepared, allocate, launch.

Between two layers of a model the host's caches go cold, and each Python function that a call reaches costs it
microseconds. So this is one flat function, for which all that follows from the shapes is worked out beforehand.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import uint8

from cudnn_srelu import compat
from cudnn_srelu.dispatch.entry import Call
from cudnn_srelu.dispatch.observers import recorders
from cudnn_srelu.dispatch.prepared import Prepared
from cudnn_srelu.dispatch.streams import current_handle, switched_to

Made = dict[str, torch.Tensor]  # The outputs that a call allocated, by name.
Launcher = Callable[[tuple[Any, ...], Call | None], Made | None]  # It returns None for tensors that it does not match.

_address_of = torch.Tensor.data_ptr


def launcher(prepared: Prepared, sample: tuple[Any, ...]) -> Launcher | None:
    """Returns the warm path of the calls whose tensors are like these, or None if `prepared` is not for them.

    It keeps no tensor.
    """
    if (matches := prepared.matcher_for(sample)) is None:
        return None
    validated, planned, pick = prepared.validated, prepared.planned, prepared.pick_if_plain
    shape, device = sample[0].shape, validated.device
    outputs = [(name, *layout) for name, layout in validated.outputs(shape).items()]
    constants = {"m": prepared.row_count(shape), **validated.scalars}
    index = planned.device.index if planned else None
    is_only_gpu = index is not None and torch.cuda.device_count() == 1
    plan: Any = planned and planned.selection.plan
    scratch = plan.workspace_size if pick else 0

    def launch(tensors: tuple[Any, ...], call: Call | None) -> Made | None:
        if not matches(*tensors):
            return None
        try:
            addresses = [*map(_address_of, tensors)]
        except RuntimeError:
            return None  # A tensor has no memory of its own, and validation will name it.
        if pick is None and prepared.admit(tensors, tuple(addresses)) is None:
            return None
        if planned is None:
            return {}

        stream, scalars = None, constants
        if call is not None:
            stream, scalars = call.stream, {**constants, **call.scalars}
        if stream is None and (is_only_gpu or (index is not None and compat.current_device() == index)):
            handle = compat.current_stream(index)
        elif (handle := current_handle(index, device, stream)) is None:
            with switched_to(device, stream):
                return itself()(tensors, call and call._replace(stream=None))

        allocate, made = compat.allocator(device, index), {}
        for name, sizes, strides, dtype in outputs:
            made[name] = output = allocate(sizes, strides, dtype)
            addresses.append(_address_of(output))
        if pick is None:
            planned.launch(dict(zip(validated.given, tensors, strict=True)) | made, scalars, allocate, handle)
            return made

        if is_raw := scratch and allocate is compat.empty_on_gpu:  # Nothing watches, so it need not be a tensor.
            addresses.append(compat.raw_alloc(scratch, handle))
        else:
            workspace = allocate((scratch,), (1,), uint8) if scratch else None
            addresses.append(0 if workspace is None else _address_of(workspace))
        try:
            if (wanted := pick(*addresses) or prepared.admit(tensors, tuple(addresses))) is None:
                return None
            plan.launch_at(wanted, scalars, handle)
        finally:
            if is_raw:
                compat.raw_delete(addresses[-1])
        if recorders:
            planned.report(constants["m"])
        return made

    itself: Any = weakref.ref(launch)  # A cycle would keep the plan until the next collection.
    return launch
