"""The way of every call, be it a GEMM, a whole layer or an auxiliary operation: find it prepared, or prepare it."""

from collections.abc import Hashable
from typing import Any

import torch

from cudnn_srelu.dispatch.ahead import prepare_with_other_counts
from cudnn_srelu.dispatch.arguments import check_tensor
from cudnn_srelu.dispatch.cache import keep, launchers, prepared_calls
from cudnn_srelu.dispatch.entry import Call, Entry
from cudnn_srelu.dispatch.observers import dry_calls, run_dry
from cudnn_srelu.dispatch.warm import Made, launcher
from cudnn_srelu.planning import settings
from cudnn_srelu.problem.counts import row_range

# A stride is part of a plan, and that of `hidden[:, -1]` grows with the sequence. So rows are read in place only if
# they are at most so many of their lengths apart, as padded rows and the parts of a fused projection's output are.
_FARTHEST_ROWS = 4


def run(call: Call) -> dict[str, Any]:
    """Launches a call that has a plan or else an error. Returns the tensors that it allocated."""
    entry, given, outputs, options, _, _ = call
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    signature = options, getattr(given.get("b"), "shape", None), *tensors, *outputs, *outputs.values()
    return launch(entry, signature, tuple(tensors.values()), call)  # type: ignore[return-value]


def launch(entry: Entry, signature: Hashable, tensors: tuple[Any, ...], call: Call | None) -> Made | None:
    """Returns the tensors that it allocated, which are none if the caller must run it in steps.

    `tensors` are those that are present, and `signature` holds their names and all else that tells calls apart.
    Without the `call` itself, it returns None unless such a call is prepared. Its tensors then need no other check,
    since they are just like some that have passed them all.
    """
    if dry_calls.get() is not None:
        zeros = call and run_dry(call)
        if call is None or zeros is not None:
            return zeros
    try:
        known = launchers(entry, signature, settings(), tensors[0].shape)
    except (TypeError, LookupError, AttributeError, RuntimeError):
        if call is None:
            return None
        call.validate()  # This names the argument at fault.
        raise
    for each in known:
        if (made := each(tensors, call)) is not None:
            return made

    # This shape is new, but its count may lie in the range of one that is not.
    key, shape = (entry, signature, settings()), tensors[0].shape
    for prepared in prepared_calls(key, row_range(entry.rows(shape))) if shape else ():
        if (made := (each := launcher(prepared, shape))(tensors, call)) is not None:
            keep(each, known)
            return made
    if call is None:
        return None
    if substitutes := _substitutes(call):
        call = call._replace(tensors={**call.tensors, **substitutes})
        return launch(entry, signature, tuple(each for each in call.tensors.values() if each is not None), call)
    keep(each := launcher(prepare_with_other_counts(call, key), shape), known)
    made = each(tensors, call)
    assert made is not None, "a call must match what was prepared for it"
    return made


def _substitutes(call: Call) -> dict[str, torch.Tensor]:
    """Returns a stand-in for each tensor that no prepared call could match for long."""
    substitutes, seen = {}, set()
    for name, tensor in call.tensors.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if id(tensor) in seen:  # torch's matcher refuses one object in two places.
            substitutes[name] = tensor.detach()
        seen.add(id(tensor))
        # A copy would run on the current stream.
        if name in call.entry.by_row and call.stream is None:
            check_tensor(call.entry.label(name, call.options), tensor)
            is_rows = tensor.ndim in (1, 2) and len(tensor) > 1
            if is_rows and tensor.stride(0) > _FARTHEST_ROWS * max(tensor.shape[1:].numel(), 1):
                substitutes[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
    return substitutes
