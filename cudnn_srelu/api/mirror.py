"""What the mirrors of NVIDIA's entry points share: their rules, their result type and their base class."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from cudnn_srelu.api import call
from cudnn_srelu.api.call import Entry, Given, Wanted
from cudnn_srelu.api.ops import run_uncompiled
from cudnn_srelu.api.spellings import as_dtype, split_alpha
from cudnn_srelu.api.validation import (
    FLOATS,
    FP4,
    FP8,
    Contract,
    Layouts,
    check_choice,
    check_dtype,
    checked_expected_m,
    refuse,
)
from cudnn_srelu.formats import E4M3, E8M0, ELEMENTS

OPTIONS_SCHEMA = (
    "str major, ScalarType acc_dtype, int[] mma_tiler_mn, int[]? cluster_shape_mn, int sf_vec_size, bool vector_f32, "
    "SymInt? expected_m"
)
_MAX_CLUSTER = 16
_ONE_VALUE = ("1", "")


class TupleDict(dict[str, Any]):
    """A wrapper's results: a dict that is also indexed by position, and unpacks into its values."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __getitem__(self, key: str | int) -> Any:
        if not isinstance(key, int):
            return super().__getitem__(key)
        if not 0 <= key < len(self):
            raise IndexError(f"there is no result {key}; the results are {', '.join(self.keys())}")
        return list(self.values())[key]


def roles(pattern: str, names: str, **others: str) -> dict[str, str]:
    """An Entry's table, for arguments that are named after their fields by `pattern`, and then any others."""
    return {pattern.format(name): name for name in names.split()} | others


def side_outputs(a: Any, sfa: Any, d_dtype: torch.dtype) -> Wanted:
    """The dtypes of the amax and the SFD that a dense wrapper allocates. Validation deals with non-tensors."""
    if d_dtype in FP8:
        return None, getattr(sfa, "dtype", None)
    return torch.float32 if isinstance(a, torch.Tensor) and a.dtype in FP4 else None, None


def rules(
    layouts: Layouts,
    major: str,
    acc_dtype: Any,
    mma_tiler_mn: Any,
    cluster_shape_mn: Any,
    sf_vec_size: int,
    vector_f32: bool,
    expected_m: int | None,
) -> Contract:
    """The documented rules, for the forward, backward and grouped calls alike."""
    group_rows = layouts.get("group_rows")
    contiguous = group_rows is not None and group_rows.name == "padded_offsets"
    masked = group_rows is not None and not contiguous
    backward = "grad" in layouts
    if contiguous:
        check_choice("cd_major", major, ("n",))
    check_choice("d_major" if backward else "c_major", major, ("m", "n"))
    check_choice("acc_dtype", as_dtype("acc_dtype", acc_dtype), (torch.float32,))
    _check_hints(mma_tiler_mn, cluster_shape_mn, vector_f32)
    _check_formats(layouts, sf_vec_size)
    check_dtype(layouts["prob"], FLOATS if contiguous else (torch.float32,))
    for role in ("bias", "grad"):
        check_dtype(layouts.get(role), FLOATS)
    for role in ("alpha", "amax", "norm_const", "dprob"):
        check_dtype(layouts.get(role), (torch.float32,))
    check_dtype(group_rows, (torch.int32,))
    l = "1" if contiguous else "L"
    forms = {
        "a": (f"MK{l}",),
        "b": ("NKL",),
        **dict.fromkeys(("c", "d", "d_col", "grad"), (f"MN{l}",)),
        **dict.fromkeys(("prob", "dprob"), (f"M1{l}",)),
        "bias": ("NL",),
        "alpha": ("L",) if contiguous else (*_ONE_VALUE, "L"),
        "norm_const": _ONE_VALUE,
        "group_rows": ("L",),
        "amax": ("L1",) if contiguous else ("1",),
    }
    return Contract(
        forms,
        dict.fromkeys(("sfa", "sfb", "sfd", "sfd_col"), int(sf_vec_size)),
        "dsrelu" if backward else "srelu",
        "contiguous" if contiguous else "masked" if masked else "dense",
        checked_expected_m(expected_m, masked),
        column_major=major == "m",
        ignored=() if layouts["d"].dtype in FP8 else ("sfd", "norm_const"),
    )


def _check_hints(mma_tiler_mn: Any, cluster_shape_mn: Any, vector_f32: Any) -> None:
    if not _is_pair(mma_tiler_mn) or mma_tiler_mn[0] not in (128, 256) or mma_tiler_mn[1] not in (64, 128, 192, 256):
        refuse("mma_tiler_mn", repr(mma_tiler_mn), "a pair: 128 or 256, then 64, 128, 192 or 256")
    if cluster_shape_mn is not None and not (
        _is_pair(cluster_shape_mn)
        and all(size > 0 and size.bit_count() == 1 for size in cluster_shape_mn)
        and cluster_shape_mn[0] * cluster_shape_mn[1] <= _MAX_CLUSTER
    ):
        needed = f"None, or a pair of powers of two whose product is at most {_MAX_CLUSTER}"
        refuse("cluster_shape_mn", repr(cluster_shape_mn), needed)
    check_choice("vector_f32", vector_f32, (False, True))


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(each, int) for each in value)


def _check_formats(layouts: Layouts, sf_vec_size: Any) -> None:
    a, sfa, d = layouts["a"], layouts["sfa"], layouts["d"]
    check_dtype(a, (*FP4, *FP8))
    check_dtype(layouts["b"], (a.dtype,), f", the dtype of {a.name}")
    check_dtype(sfa, (E8M0.dtype, E4M3.dtype))
    for role in ("sfb", "sfd"):
        check_dtype(layouts.get(role), (sfa.dtype,), f", the dtype of {sfa.name}")
    check_choice("sf_vec_size", sf_vec_size, (16, 32))
    if a.dtype in FP8:
        check_choice("sf_vec_size", sf_vec_size, (32,), f" when {a.name} is FP8")
    if sf_vec_size == 32:
        check_dtype(sfa, (E8M0.dtype,), " when sf_vec_size is 32")
    for role in ("c", "d"):
        check_dtype(layouts.get(role), (*FLOATS, *FP8))
    if a.dtype in FP4:
        check_dtype(d, FLOATS, f" when {a.name} is FP4: FP4 input cannot give an FP8 D")
    for role in ("sfd", "norm_const"):
        if d.dtype in FP8 and role not in layouts:
            name = f"sample_{role}" if a.name.startswith("sample") else f"{role}_tensor"
            refuse(name, None, f"a tensor when {d.name} is FP8 ({d.dtype})")


class MirroredOp:
    """A call whose outputs the caller owns. It keeps the layouts of its samples, but not the tensors."""

    _SAMPLES: ClassVar[Entry]
    _ARGUMENTS: ClassVar[Entry]

    def __init__(self, samples: Given, alpha: float | torch.Tensor, hints: tuple[Any, ...]) -> None:
        self.alpha = alpha
        self._options = ("n", *call.frozen(hints))
        self._refusal: str | None = None
        self._dtypes: tuple[torch.dtype | None, ...] = ()
        try:
            given = (*samples, split_alpha(alpha)[1])
            self._SAMPLES.check_tensors(given)
        except ValueError as error:
            self._refusal = str(error)
        else:
            self._signature = call.signature_of(given)
            self._addresses = [tensor.data_ptr() for tensor in given if tensor is not None]

    def check_support(self) -> bool:
        """True, or a `ValueError` that names the argument at fault."""
        self._validate_samples()
        return True

    def compile(self) -> None:
        """Build the plan for the samples now, and not in the first `execute`."""
        described = self._validate_samples()
        call.select(described.problem, described.device)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.execute(*args, **kwargs)  # type: ignore[attr-defined]

    def _validate_samples(self) -> call.Described:
        if self._refusal is not None:
            raise ValueError(self._refusal)
        described = call.validate(self._SAMPLES, self._signature, (), (*self._options, None))
        if described.check_overlap is not None:
            described.check_overlap(self._addresses)
        self._dtypes = tuple(facts and facts[2] for facts in self._signature[:-1])
        return described

    def _execute(self, tensors: Given, alpha: Any, masked_m: Any, expected_m: int | None, stream: Any) -> None:
        if not self._dtypes:
            self._validate_samples()
        alpha, alpha_tensor = split_alpha(self.alpha if alpha is None else alpha)
        run = run_uncompiled if torch.compiler.is_compiling() else call.run
        options = (self._dtypes, *self._options, expected_m)
        run(self._ARGUMENTS, (*tensors, alpha_tensor, masked_m), (), options, alpha, stream)


def class_entries(fields: str, required: str, **renamed: str) -> tuple[Entry, Entry]:
    """The entries for a class's samples and for its `execute`. `renamed` gives the field behind an argument."""
    names = {name: renamed.get(name, name) for name in fields.split()}

    def rules_with_sample_dtypes(layouts: Layouts, dtypes: Wanted, *options: Any) -> Contract:
        for (name, role), dtype in zip(names.items(), dtypes, strict=True):
            if dtype is not None and role in layouts and ELEMENTS.get(layouts[role].dtype) != ELEMENTS[dtype]:
                refuse(layouts[role].name, layouts[role].dtype, f"{dtype}, the dtype of sample_{name}")
        return rules(layouts, *options)

    samples = {f"sample_{name}": role for name, role in names.items()} | {"alpha": "alpha"}
    arguments = {f"{name}_tensor": role for name, role in names.items()} | {"alpha": "alpha", "masked_m": "group_rows"}
    return Entry(samples, {}, required.split(), rules), Entry(arguments, {}, required.split(), rules_with_sample_dtypes)
