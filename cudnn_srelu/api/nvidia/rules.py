"""The options and the documented rules that NVIDIA's forward, backward and grouped calls share."""

from typing import Any, NamedTuple

import torch

from cudnn_srelu.dispatch.geometry import Contract, Layouts
from cudnn_srelu.dispatch.validation import check_dtype, checked_expected_m
from cudnn_srelu.errors import check_choice, refuse
from cudnn_srelu.formats import E4M3, E8M0, FLOATS, FP4, FP8

_MAX_CLUSTER = 16
_ONE_VALUE = ("1", "")


class Options(NamedTuple):
    major: str
    acc_dtype: torch.dtype
    mma_tiler_mn: Any
    cluster_shape_mn: Any
    sf_vec_size: int
    vector_f32: bool
    grouping: Any = "dense"
    expected_m: int | None = None
    activation: str = "srelu"


OPTIONS_SCHEMA = (
    "str major, ScalarType acc_dtype, int[] mma_tiler_mn, int[]? cluster_shape_mn, int sf_vec_size, bool vector_f32, "
    "str grouping, SymInt? expected_m, str activation"
)


def pair(hint: Any) -> Any:
    """Turns a list into a tuple, since options are hashed and callers give either."""
    return tuple(hint) if isinstance(hint, list) else hint


def rules(layouts: Layouts, options: Options) -> Contract:
    contiguous, backward = options.grouping == "contiguous", "dprob" in layouts
    if contiguous:
        check_choice("cd_major", options.major, ("n",))
    check_choice("d_major" if backward else "c_major", options.major, ("m", "n"))
    check_choice("acc_dtype", options.acc_dtype, (torch.float32,))
    check_hints(options.mma_tiler_mn, options.cluster_shape_mn)
    check_choice("vector_f32", options.vector_f32, (False, True))
    _check_formats(layouts, options.sf_vec_size)
    check_given_for_fp8(layouts, sfd="sfd_row" if contiguous else "sfd", norm_const="norm_const")
    for role in ("prob", "alpha"):
        check_dtype(layouts.get(role), FLOATS if contiguous else (torch.float32,))
    for role in ("bias", "grad"):
        check_dtype(layouts.get(role), FLOATS)
    for role in ("amax", "norm_const", "dprob"):
        check_dtype(layouts.get(role), (torch.float32,))
    check_dtype(layouts.get("group_rows"), (torch.int32,))
    l = "1" if contiguous else "L"
    forms = {
        "a": (f"MK{l}",),
        "b": ("NKL",),
        **dict.fromkeys(("c", "d", "grad"), (f"MN{l}",)),
        **dict.fromkeys(("prob", "dprob"), (f"M1{l}",)),
        "bias": ("NL",),
        "alpha": ("L",) if contiguous else (*_ONE_VALUE, "L"),
        "norm_const": (*_ONE_VALUE, "11", "111"),
        "group_rows": ("L",),
        "amax": ("L1",) if contiguous else ("1",),
    }
    return Contract(
        forms,
        dict.fromkeys(("sfa", "sfb", "sfd"), int(options.sf_vec_size)),
        options.activation,
        backward,
        options.grouping,
        checked_expected_m(options.expected_m, masked=options.grouping == "masked"),
        column_major=options.major == "m",
        ignored=() if layouts["d"].dtype in FP8 else ("sfd", "norm_const"),
    )


def check_hints(mma_tiler_mn: Any, cluster_shape_mn: Any) -> None:
    if not _is_pair(mma_tiler_mn) or mma_tiler_mn[0] not in (128, 256) or mma_tiler_mn[1] not in (64, 128, 192, 256):
        refuse("mma_tiler_mn", repr(mma_tiler_mn), "a pair: 128 or 256, then 64, 128, 192 or 256")
    if cluster_shape_mn is not None and not (
        _is_pair(cluster_shape_mn)
        and all(size > 0 and size.bit_count() == 1 for size in cluster_shape_mn)
        and cluster_shape_mn[0] * cluster_shape_mn[1] <= _MAX_CLUSTER
    ):
        needed = f"None, or a pair of powers of two whose product is at most {_MAX_CLUSTER}"
        refuse("cluster_shape_mn", repr(cluster_shape_mn), needed)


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


def check_given_for_fp8(layouts: Layouts, **stems: str) -> None:
    """Checks that an FP8 D comes with the roles that it needs. `stems` are NVIDIA's words for those."""
    d = layouts["d"]
    for role, stem in stems.items():
        if d.dtype in FP8 and role not in layouts:
            name = f"sample_{stem}" if layouts["a"].name.startswith("sample") else f"{stem}_tensor"
            refuse(name, None, f"a tensor when {d.name} is FP8 ({d.dtype})")
