"""The entry points as `torch.library` custom ops, which is how torch's compiler sees them."""

from collections.abc import Sequence
from typing import Any

import torch

from cudnn_srelu.api.call import Entry, Given, Wanted, frozen, run

_NONE = "none"


class Operation:
    """Calls an entry directly, or through its op `cudnn_srelu::<name>` while torch is compiling.

    The op takes and returns FP4 and FP8 tensors as bytes, which every part of the compiler knows. Its `dtypes`
    has a word for each of the entry's given tensors, then for each output: the true dtype, or "none".
    """

    def __init__(self, name: str, entry: Entry, options_schema: str) -> None:
        self.entry = entry
        schema = f"(Tensor[] tensors, str dtypes, float alpha, {options_schema}) -> Tensor[]"
        self.op = torch.library.custom_op(f"cudnn_srelu::{name}", self._run, mutates_args=(), schema=schema)
        self.op.register_fake(self._allocate)

    def __call__(self, given: Given, wanted: Wanted, options: tuple[Any, ...], alpha: float, stream: Any) -> list[Any]:
        if not torch.compiler.is_compiling():
            return run(self.entry, given, wanted, options, alpha, stream)
        if stream is not None:
            # The compiler reuses memory in the order of its own stream.
            return run_uncompiled(self.entry, given, wanted, options, alpha, stream)
        dtypes = [None if tensor is None else tensor.dtype for tensor in given] + list(wanted)
        words = " ".join([_NONE if dtype is None else str(dtype)[len("torch.") :] for dtype in dtypes])
        tensors = [_as(tensor.detach(), _carrier(tensor.dtype)) for tensor in given if tensor is not None]
        return _fill(self.op(tensors, words, alpha, *options), wanted)

    def _unpack(self, tensors: Sequence[torch.Tensor], words: str) -> tuple[list[Any], Wanted]:
        dtypes = tuple(None if word == _NONE else getattr(torch, word) for word in words.split())
        count = len(self.entry.given)
        return _fill(tensors, dtypes[:count]), dtypes[count:]

    def _run(self, tensors: Sequence[torch.Tensor], dtypes: str, alpha: float, *options: Any) -> list[torch.Tensor]:
        outputs = run(self.entry, *self._unpack(tensors, dtypes), frozen(options), alpha, None)
        return [_as(output, _carrier(output.dtype)) for output in outputs if output is not None]

    def _allocate(
        self, tensors: Sequence[torch.Tensor], dtypes: str, alpha: float, *options: Any
    ) -> list[torch.Tensor]:
        given, wanted = self._unpack(tensors, dtypes)
        signature = tuple(None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in given)
        _, outputs = self.entry.lay_out(self.entry.layouts(signature), wanted, options)
        return [
            torch.empty_strided(each.shape, each.strides, dtype=_carrier(each.dtype), device=each.device)
            for each in outputs.values()
        ]


# Breaks the compiled graph around the call. The public `torch.compiler.disable` would import the compiler now.
run_uncompiled = torch._disable_dynamo(run)


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 else dtype


def _as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _fill(tensors: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype | None]) -> list[Any]:
    """The tensors in their true dtypes, with None wherever `dtypes` has it."""
    remaining = iter(tensors)
    return [None if dtype is None else _as(next(remaining), dtype) for dtype in dtypes]
