"""What NVIDIA's grouped calls share: their options, their rules, the two ways to give weights, and a base class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from cudnn_srelu.api.nvidia.mirror import MirroredOp, argument_names, named_entries
from cudnn_srelu.api.nvidia.rules import Options, check_given_for_fp8, pair, rules
from cudnn_srelu.dispatch.arguments import activation_of, as_dtype
from cudnn_srelu.dispatch.gemm_entry import GemmEntry
from cudnn_srelu.dispatch.geometry import Contract, Layout, Layouts, is_column_major
from cudnn_srelu.dispatch.validation import check_dtype
from cudnn_srelu.errors import check_choice, refuse
from cudnn_srelu.formats import ELEMENTS, FLOATS, FP4, FP8, ceil_div, swizzled_shape, swizzled_strides
from cudnn_srelu.formats.scale_layout import scale_shapes

REQUIRED = ("a", "sfa", "alpha", "prob", "group_rows")
# NVIDIA's words for roles.
_STEMS = {"sfd": "sfd_row", "saved_c": "c", "recomputed": "d_srelu", "sf_recomputed": "sfd_col_d_srelu"}
_UNSUFFIXED = {"group_rows": "padded_offsets", "b_ptrs": "b_ptrs", "sfb_ptrs": "sfb_ptrs"}
_BESIDE_FP8_D = ("d_col", "sfd_col", "sf_recomputed")


class GroupedOptions(NamedTuple):
    major: str
    acc_dtype: torch.dtype
    mma_tiler_mn: Any
    cluster_shape_mn: Any
    sf_vec_size: int
    vector_f32: bool
    activation: str
    discrete_col_sfd: bool
    # Of the weights behind pointers.
    b_shape: Any = None  # (N,) or (N, K)
    b_dtype: torch.dtype | None = None
    b_major: str = "k"


OPTIONS_SCHEMA = (
    "str major, ScalarType acc_dtype, int[] mma_tiler_mn, int[]? cluster_shape_mn, int sf_vec_size, bool vector_f32, "
    "str activation, bool discrete_col_sfd, SymInt[]? b_shape, ScalarType? b_dtype, str b_major"
)


def grouped_options(
    major: str,
    acc_dtype: Any,
    hints: tuple[Any, Any, bool],
    sf_vec_size: int,
    discrete_col_sfd: bool,
    tanh_clamp_scale: float | None,
    pointed_to: tuple[Any, Any, str] | None,
) -> tuple[GroupedOptions, dict[str, float]]:
    """Returns a call's options and scalars. `pointed_to` is the shape, dtype and major of weights behind pointers."""
    mma_tiler_mn, cluster_shape_mn, vector_f32 = hints
    activation, scalars = activation_of(tanh_clamp_scale)
    acc_dtype = torch.float32 if acc_dtype is None else as_dtype("acc_dtype", acc_dtype)
    common = major, acc_dtype, pair(mma_tiler_mn), pair(cluster_shape_mn), sf_vec_size, vector_f32
    options = GroupedOptions(*common, activation, bool(discrete_col_sfd))
    if pointed_to is not None:
        shape, dtype, b_major = pointed_to
        if not all(isinstance(size, int | torch.SymInt) and size >= 0 for size in shape):
            refuse("n" if len(shape) == 1 else "b_shape", repr(shape[0] if len(shape) == 1 else shape), "B's size")
        options = GroupedOptions(*options[:-3], shape, as_dtype("b_dtype", dtype), b_major)
    return options, {"alpha": 1.0, **scalars}


def grouped_names(**renamed: str) -> dict[str, str]:
    """Maps each role to its argument in a wrapper or an `execute`."""
    stems = {role: f"{stem}_tensor" for role, stem in {**_STEMS, "alpha": "alpha"}.items()}
    return argument_names("{}_tensor", **stems | _UNSUFFIXED | renamed)


def grouped_class_entries(required: tuple[str, ...], d: str) -> tuple[GemmEntry, GemmEntry]:
    """`d` is NVIDIA's word for D."""
    stems = {**_STEMS, "d": d, "alpha": "alpha", "group_rows": "padded_offsets"}
    samples = argument_names("sample_{}", **{role: f"sample_{stem}" for role, stem in stems.items()})
    samples |= {"b_ptrs": "num_experts", "sfb_ptrs": "num_experts"}
    return named_entries(samples, grouped_names(d=f"{d}_tensor"), (*REQUIRED, *required), grouped_rules)


def grouped_rules(layouts: Layouts, options: GroupedOptions) -> Contract:
    _check_weights_are_given_once(layouts, options)
    implied = {} if options.b_shape is None else _stacked_weights(layouts, options)
    contract = rules({**layouts, **implied}, Options(*options[:6], "contiguous", None, options.activation))
    d, sfa = layouts["d"], layouts["sfa"]
    check_given_for_fp8(layouts, d_col="d_col", sfd_col="sfd_col")
    if "recomputed" in layouts:
        check_given_for_fp8(layouts, sf_recomputed=_STEMS["sf_recomputed"])
    for roles, model in ((("d_col", "recomputed"), d), (("sfd_col", "sf_recomputed"), sfa)):
        for role in roles:
            check_dtype(layouts.get(role), (model.dtype,), f", the dtype of {model.name}")
    check_dtype(layouts.get("saved_c"), (*FLOATS, *FP8))
    check_dtype(layouts.get("dbias"), FLOATS)
    forms = dict.fromkeys(("d_col", "saved_c", "recomputed"), ("MN1",))
    forms |= {"dbias": ("LN1",), "b_ptrs": ("L",), "sfb_ptrs": ("L",)}
    unused = () if "recomputed" in layouts else ("sf_recomputed",)
    return replace(
        contract,
        forms={**contract.forms, **forms},
        blocks={**contract.blocks, **dict.fromkeys(("sfd_col", "sf_recomputed"), contract.blocks["sfa"])},
        ignored=(*contract.ignored, *(unused if d.dtype in FP8 else _BESIDE_FP8_D)),
        implied=implied,
        scales_by_expert=options.discrete_col_sfd and d.dtype in FP8,
    )


def _check_weights_are_given_once(layouts: Layouts, options: GroupedOptions) -> None:
    stacked, pointers = ("b", "sfb"), ("b_ptrs", "sfb_ptrs")
    wanted, unwanted = (stacked, pointers) if options.b_shape is None else (pointers, stacked)
    names = grouped_names()
    for role in unwanted:
        if role in layouts:
            raise ValueError(
                f"{layouts[role].name} was given, but this call takes its weights as {names[wanted[0]]} and "
                f"{names[wanted[1]]}; give either both tensors or both pointer arrays"
            )
    for role in wanted:
        if role not in layouts:
            refuse(f"sample_{role}" if layouts["a"].name.startswith("sample") else names[role], None, "a torch tensor")


def _stacked_weights(layouts: Layouts, options: GroupedOptions) -> dict[str, Layout]:
    """Returns the layouts of B and its scales, as they would be if the experts behind the pointers lay end to end."""
    a, sfa, pointers = layouts["a"], layouts["sfa"], layouts["b_ptrs"]
    for each in (pointers, layouts["sfb_ptrs"]):
        check_dtype(each, (torch.int64,))
    for each, axes, needed in ((a, 3, "(M, K, 1)"), (pointers, 1, "(experts,)")):
        if len(each.shape) != axes:
            raise ValueError(f"{each.name} has shape {each.shape}; it must be {needed}")
    check_dtype(a, (*FP4, *FP8))
    if ELEMENTS.get(options.b_dtype) != ELEMENTS[a.dtype]:  # type: ignore[arg-type]
        refuse("b_dtype", options.b_dtype, f"{a.dtype}, the dtype of {a.name}")
    check_choice("sf_vec_size", options.sf_vec_size, (16, 32))
    packing = ELEMENTS[a.dtype].packing
    check_choice("b_major", options.b_major, ("k", "n") if packing == 1 else ("k",), f" when {a.name} is {a.dtype}")
    k = a.shape[1] * (1 if is_column_major(*a.shape[:2], *a.strides[:2]) else packing)
    n, *given_k = options.b_shape
    if given_k not in ([], [k]) or k % packing:
        raise ValueError(f"{a.name} has shape {a.shape}, so K = {k}; b_shape must have that K, and for FP4 an even one")
    l, width, blocks = pointers.shape[0], k // packing, ceil_div(k, options.sf_vec_size)
    strides = (width, 1, n * width) if options.b_major == "k" else (1, n, n * width)
    return {
        "b": Layout("b_ptrs", (n, width, l), strides, a.dtype, a.device),
        "sfb": Layout("sfb_ptrs", swizzled_shape(n, blocks, l), swizzled_strides(n, blocks), sfa.dtype, a.device),
    }


def as_packed(a: Any, b: Any, sfa: Any, sf_vec_size: Any) -> tuple[Any, Any]:
    """Views uint8 operands in bytes if their shapes count FP4 values, as NVIDIA's grouped calls have them.

    The number of A's scales tells the two apart. If it fits both, bytes are counted.
    """
    if not (_is_bytes_along_k(a) and isinstance(sfa, torch.Tensor) and sf_vec_size in (16, 32)):
        return a, b
    m, k, _ = a.shape
    by_bytes, by_values = (tuple(sfa.shape) in scale_shapes(m, ceil_div(each, sf_vec_size), 1) for each in (2 * k, k))
    if by_bytes or not by_values:
        return a, b
    return _halved(a), _halved(b) if _is_bytes_along_k(b) and b.shape[1] == k else b


def _is_bytes_along_k(operand: Any) -> bool:
    return (
        isinstance(operand, torch.Tensor)
        and operand.dtype == torch.uint8
        and operand.ndim == 3
        and operand.stride(1) == 1
        and all(operand.stride(axis) % 2 == 0 or operand.shape[axis] == 1 for axis in (0, 2))
        and operand.shape[1] % 2 == 0
    )


def _halved(operand: torch.Tensor) -> torch.Tensor:
    (rows, k, l), (row_stride, _, batch_stride) = operand.shape, operand.stride()
    return operand.as_strided((rows, k // 2, l), (row_stride // 2, 1, batch_stride // 2))


def pointed_to(samples: Mapping[str, Any], num_experts: Any, b_shape: Any, b_dtype: Any, b_major: str) -> Any:
    """Returns the shape, dtype and major of weights that `execute` will get as pointers, or None for stacked ones."""
    if (samples["b"] is None) == (num_experts is None):
        raise ValueError("give either sample_b and sample_sfb, or num_experts, b_shape and b_dtype")
    if num_experts is None:
        return None
    if not isinstance(num_experts, int) or num_experts < 1:
        refuse("num_experts", repr(num_experts), "a positive count")
    if not isinstance(b_shape, tuple | list) or len(b_shape) not in (2, 3):
        refuse("b_shape", repr(b_shape), "(N, K)")
    return tuple(b_shape[:2]), b_dtype, b_major


class GroupedOp(MirroredOp):
    def __init__(
        self, samples: dict[str, Any], num_experts: int | None, options: GroupedOptions, scalars: dict[str, float]
    ) -> None:
        samples["a"], samples["b"] = as_packed(samples["a"], samples["b"], samples["sfa"], options.sf_vec_size)
        if num_experts is not None and isinstance(a := samples["a"], torch.Tensor):
            # NVIDIA's classes take no samples of the pointers.
            samples["b_ptrs"] = samples["sfb_ptrs"] = torch.empty(num_experts, dtype=torch.int64, device=a.device)
        super().__init__(samples, 1.0, options)
        self._scalars, self._block = scalars, options.sf_vec_size
        self._promised = [role for role in ("bias", "dbias") if samples.get(role) is not None]

    def _run_grouped(self, tensors: dict[str, Any], stream: Any) -> None:
        for role in self._promised:
            if tensors[role] is None:
                refuse(f"{role}_tensor", None, f"a tensor, since sample_{role} was given")
        tensors["a"], tensors["b"] = as_packed(tensors["a"], tensors["b"], tensors["sfa"], self._block)
        self._run(tensors, self._scalars, stream)
