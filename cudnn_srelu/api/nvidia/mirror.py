"""What the mirrors of NVIDIA's entry points share: their arguments' names, their result type and their base class."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from cudnn_srelu.api.nvidia.rules import pair, rules
from cudnn_srelu.dispatch.arguments import as_dtype, split_alpha
from cudnn_srelu.dispatch.call import run
from cudnn_srelu.dispatch.entry import Call, Validated
from cudnn_srelu.dispatch.gemm_entry import GemmEntry
from cudnn_srelu.dispatch.geometry import Contract, Layouts
from cudnn_srelu.dispatch.ops import run_uncompiled
from cudnn_srelu.dispatch.prepared import select
from cudnn_srelu.errors import refuse
from cudnn_srelu.formats import ELEMENTS, FP4, FP8
from cudnn_srelu.problem import ROLES, Scalars, describe_device


class TupleDict(dict[str, Any]):
    """A wrapper's results: a dict that is also indexed and sliced by position, and unpacks into its values."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(self.values())[key]
        if not isinstance(key, int):
            return super().__getitem__(key)
        if not 0 <= key < len(self):
            raise IndexError(f"there is no result {key}; the results are {', '.join(self.keys())}")
        return list(self.values())[key]


def argument_names(pattern: str, **renamed: str) -> dict[str, str]:
    """Maps each role to its argument, which is named after it by `pattern` unless it is `renamed`."""
    return {role: pattern.format(role) for role in ROLES} | {"alpha": "alpha", "group_rows": "masked_m"} | renamed


def side_outputs(a: Any, sfa: Any, d_dtype: torch.dtype) -> dict[str, torch.dtype | None]:
    """Returns the dtypes of the amax and SFD that a dense wrapper allocates. Validation deals with non-tensors."""
    if d_dtype in FP8:
        return {"amax": None, "sfd": getattr(sfa, "dtype", None)}
    return {"amax": torch.float32 if isinstance(a, torch.Tensor) and a.dtype in FP4 else None, "sfd": None}


class _ExecuteOptions(NamedTuple):
    options: Any
    sample_dtypes: tuple[tuple[str, torch.dtype], ...]


def class_entries(required: tuple[str, ...], **stems: str) -> tuple[GemmEntry, GemmEntry]:
    """The entries for a class's samples and for its `execute`. `stems` are NVIDIA's words for roles, if they differ."""
    samples = argument_names("sample_{}", **{role: f"sample_{stem}" for role, stem in stems.items()})
    arguments = argument_names("{}_tensor", **{role: f"{stem}_tensor" for role, stem in stems.items()})
    return named_entries(samples, arguments, required, rules)


def named_entries(
    samples: Mapping[str, str],
    arguments: Mapping[str, str],
    required: tuple[str, ...],
    rules: Callable[[Layouts, Any], Contract],
) -> tuple[GemmEntry, GemmEntry]:
    def rules_with_sample_dtypes(layouts: Layouts, options: _ExecuteOptions) -> Contract:
        for role, dtype in options.sample_dtypes:
            if role in layouts and ELEMENTS.get(layouts[role].dtype) != ELEMENTS[dtype]:
                refuse(layouts[role].name, layouts[role].dtype, f"{dtype}, the dtype of {samples[role]}")
        return rules(layouts, options.options)

    return GemmEntry(lambda _: samples, required, rules), GemmEntry(
        lambda _: arguments, required, rules_with_sample_dtypes
    )


class MirroredOp:
    """A call whose outputs the caller owns. It keeps the layouts of its samples, but not the tensors."""

    _SAMPLES: ClassVar[GemmEntry]
    _ARGUMENTS: ClassVar[GemmEntry]

    def __init__(self, samples: Mapping[str, Any], alpha: float | torch.Tensor, options: Any) -> None:
        """Keeps any fault in the arguments for `check_support`, which is where NVIDIA's classes raise theirs."""
        self.alpha = alpha
        self._refusal: str | None = None
        self._execute_options: _ExecuteOptions | None = None
        try:
            self._options = options._replace(
                acc_dtype=as_dtype("acc_dtype", options.acc_dtype),
                mma_tiler_mn=pair(options.mma_tiler_mn),
                cluster_shape_mn=pair(options.cluster_shape_mn),
            )
            tensors = {"alpha": split_alpha(alpha)[1], **samples}
            self._layouts = Call(self._SAMPLES, tensors, {}, self._options, {}).layouts_in_memory()
        except ValueError as error:
            self._refusal = str(error)
        else:
            self._addresses = [tensors[role].data_ptr() for role in self._layouts]

    def check_support(self) -> bool:
        """Return True, or raise a `ValueError` that names the argument at fault."""
        self._validate_samples()
        return True

    def compile(self) -> None:
        """Build the plan for the samples now, and not in the first `execute`."""
        validated: Any = self._validate_samples()
        select(validated.task, describe_device(validated.device))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.execute(*args, **kwargs)  # type: ignore[attr-defined]

    def _validate_samples(self) -> Validated:
        if self._refusal is not None:
            raise ValueError(self._refusal)
        validated = self._SAMPLES.validate(Call(self._SAMPLES, {}, {}, self._options, {}), self._layouts)
        if validated.check_overlap is not None:
            validated.check_overlap(self._addresses)
        dtypes = tuple((role, layout.dtype) for role, layout in self._layouts.items())
        self._execute_options = _ExecuteOptions(self._options, dtypes)
        return validated

    def _execute(self, tensors: dict[str, Any], alpha: Any, stream: Any, **changed_options: Any) -> None:
        alpha, tensors["alpha"] = split_alpha(self.alpha if alpha is None else alpha)
        self._run(tensors, {"alpha": alpha}, stream, changed_options)

    def _run(self, tensors: Mapping[str, Any], scalars: Scalars, stream: Any, changed_options: Any = None) -> None:
        if self._execute_options is None:
            self._validate_samples()
        options: Any = self._execute_options
        if changed_options:
            options = options._replace(options=self._options._replace(**changed_options))
        call = Call(self._ARGUMENTS, tensors, {}, options, scalars, stream)
        (run_uncompiled if torch.compiler.is_compiling() else run)(call)
