"""A layer's call again, on inputs of just the same kind: each step of decoding.

Between two layers of a model the host's caches go cold, and every function that a call reaches costs it microseconds.
So whatever follows from the exact layouts is worked out once.
"""

from collections.abc import Callable
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.dispatch.observers import dry_calls, records
from cudnn_srelu.dispatch.prepared import address_picker
from cudnn_srelu.dispatch.spellings import FREED_BELOW
from cudnn_srelu.planning import settings

# Takes the inputs and biases, and then the packed tensors. None unless they are like those of the first call.
Repeat = Callable[[tuple[Any, ...], tuple[torch.Tensor, ...]], torch.Tensor | None]

_PACKED = (".b", ".sfb", ".b_scale")
_address_of = torch.Tensor.data_ptr


def repeater(
    tensors: dict[str, torch.Tensor], y: torch.Tensor, plan: Any, index: int | None, report: Callable[[int], None]
) -> Repeat:
    """For a call that gave `y`, on aligned tensors and without autocast, which the matcher notices. It keeps no tensor.

    A module lays out its packed tensors itself, so it is enough that they are where they were.
    """
    given = {name: tensor for name, tensor in tensors.items() if not name.endswith(_PACKED)}
    places = {name: tensor.data_ptr() for name, tensor in tensors.items() if name.endswith(_PACKED)}
    sample, packed_addresses = list(given.values()), list(places.values())
    matches = compat.layout_matcher(sample, [each.shape for each in sample], [each.stride() for each in sample])
    pick: Any = address_picker(plan, [*given, *places, "y"])
    output, scratch = (tuple(y.shape), y.stride(), y.dtype), ((plan.workspace_size,), (1,), torch.uint8)
    device, in_force, scalars = y.device, settings(), {"m": y.shape[:-1].numel(), "alpha": 1.0}
    has_other_gpus = index is not None and torch.cuda.device_count() > 1

    def repeat(inputs: tuple[Any, ...], packed: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        if not matches(*inputs) or settings() != in_force or dry_calls.get() is not None:
            return None
        if has_other_gpus and compat.current_device() != index:
            return None
        try:
            addresses, weights = [*map(_address_of, inputs)], [*map(_address_of, packed)]
        except RuntimeError:
            return None  # a tensor with no memory of its own
        for address in addresses:
            if address % 16 or address < FREED_BELOW:
                return None
        if weights != packed_addresses:
            return None
        allocate = compat.allocator(device, index)
        y, workspace = allocate(*output), allocate(*scratch)
        stream = 0 if index is None else compat.current_stream(index)
        plan.launch_at(pick([*addresses, *weights, _address_of(y), _address_of(workspace)]), scalars, stream)
        if records:
            report(y.shape[:-1].numel())
        return y

    return repeat
