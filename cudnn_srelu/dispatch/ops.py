"""The entry points as `torch.library` custom ops, which is how torch's compiler sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.dispatch.call import run
from cudnn_srelu.dispatch.entry import Call
from cudnn_srelu.dispatch.gemm_entry import GemmEntry

run_uncompiled = compat.uncompiled(run)


class Operation:
    """Runs an entry's calls directly, or through its op `cudnn_srelu::<name>` while torch is compiling.

    The op takes and returns FP4 and FP8 tensors as bytes, which every part of the compiler knows. Its strings `given`
    and `wanted` say what each tensor is, in words such as "sfa:float8_e4m3fn". The options follow, field by field.
    """

    def __init__(self, name: str, entry: GemmEntry, options: Any, options_schema: str) -> None:
        self.entry, self._options = entry, options
        fixed = "Tensor[] tensors, str given, str wanted, str scalar_names, float[] scalars"
        schema = f"({fixed}, {options_schema}) -> Tensor[]"
        self.op = torch.library.custom_op(f"cudnn_srelu::{name}", self._run, mutates_args=(), schema=schema)
        self.op.register_fake(self._allocate)

    def __call__(
        self,
        tensors: Mapping[str, Any],
        outputs: Mapping[str, torch.dtype | None],
        options: Any,
        scalars: Mapping[str, float],
        stream: Any = None,
    ) -> Mapping[str, Any]:
        """Returns the tensors that the call allocated, by role."""
        if not torch.compiler.is_compiling():
            return run(tuple.__new__(Call, (self.entry, tensors, outputs, options, scalars, stream)))
        if stream is not None:
            # The compiler reuses memory in the order of its own stream.
            return run_uncompiled(Call(self.entry, tensors, outputs, options, scalars, stream))
        present = {role: tensor.detach() for role, tensor in tensors.items() if tensor is not None}
        if "alpha" not in present and not _is_constant(scalars["alpha"]):
            # The compiler would specialize on an op's float, and compile again for each value. On a tensor it does not.
            present["alpha"] = present["a"].new_ones((), dtype=torch.float32) * scalars["alpha"]
            scalars = {**scalars, "alpha": 1.0}
        wanted = {role: dtype for role, dtype in outputs.items() if dtype is not None}
        results = self.op(
            [_as(tensor, _carrier(tensor.dtype)) for tensor in present.values()],
            _spell({role: tensor.dtype for role, tensor in present.items()}),
            _spell(wanted),
            " ".join(scalars),
            list(scalars.values()),
            *options,
        )
        return _by_role(results, wanted)

    def _call(
        self, tensors: Sequence[torch.Tensor], given: str, wanted: str, names: str, scalars: Sequence[float], *rest: Any
    ) -> Call:
        options = self._options(*(tuple(each) if isinstance(each, list) else each for each in rest))
        by_name = dict(zip(names.split(), scalars, strict=True))
        return Call(self.entry, _by_role(tensors, _read(given)), _read(wanted), options, by_name)

    def _run(self, *arguments: Any) -> list[torch.Tensor]:
        call = self._call(*arguments)
        tensors = run(call)
        return [_as(tensors[role], _carrier(tensors[role].dtype)) for role in call.outputs]

    def _allocate(self, *arguments: Any) -> list[torch.Tensor]:
        call = self._call(*arguments)
        _, outputs = self.entry.lay_out(call, call.layouts())
        return [
            torch.empty_strided(each.shape, each.strides, dtype=_carrier(each.dtype), device=each.device)
            for each in outputs.values()
        ]


def _is_constant(value: float) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(value)


def _spell(dtypes: Mapping[str, torch.dtype]) -> str:
    return " ".join([role + ":" + str(dtype)[len("torch.") :] for role, dtype in dtypes.items()])


def _read(words: str) -> dict[str, torch.dtype]:
    return {role: getattr(torch, dtype) for role, dtype in (word.split(":") for word in words.split())}


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 else dtype


def _as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _by_role(tensors: Sequence[torch.Tensor], dtypes: Mapping[str, torch.dtype]) -> dict[str, torch.Tensor]:
    return {role: _as(tensor, dtype) for tensor, (role, dtype) in zip(tensors, dtypes.items(), strict=True)}
