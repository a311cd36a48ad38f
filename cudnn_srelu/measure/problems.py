"""The Problem of a workload's call, without its tensors: they may not fit this machine, or be for another GPU."""

from dataclasses import replace
from typing import Any

from cudnn_srelu.formats import BF16, E2M1, E4M3, FORMATS, FP32, INT32
from cudnn_srelu.measure.workload import PLAIN_ELEMENTS, Workload
from cudnn_srelu.problem import Matrix, Problem, Scales, Vector

_ONE_VALUE, _FOR_EACH_BATCH = Vector(FP32), Vector(FP32, batch_stride=1)
_INDEXED_BY_ROW = ("a", "sfa", "c", "d", "sfd", "prob", "a_scale")


def problem_of(workload: Workload, exact: bool = False) -> Problem:
    fields = _operands(workload) | _outputs(workload) | _factors(workload)
    if workload.grouping != "dense":
        fields["group_rows"] = Vector(INT32, batch_stride=1)
    if workload.grouping == "contiguous":
        fields |= {name: _shared_by_batches(fields[name]) for name in _INDEXED_BY_ROW if name in fields}
    return Problem(
        workload.m,
        workload.n,
        workload.k,
        workload.l,
        activation=workload.activation,
        backward=workload.backward,
        grouping=workload.grouping,
        expected_m=workload.expected_m,
        exact=exact,
        **fields,
    )


def _operands(workload: Workload) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, rows in (("a", workload.m), ("b", workload.n)):
        if name == "a" and workload.a_dtype:
            fields[name] = Matrix.compact(PLAIN_ELEMENTS[workload.a_dtype], rows, workload.k)
            continue
        column_major = workload.transposed and workload.element != E2M1
        fields[name] = Matrix.compact(workload.element, rows, workload.k, column_major)
        if workload.format != "fp8":
            fields[f"sf{name}"] = Scales.swizzled(FORMATS[workload.format], rows, workload.k)
        if not workload.has_wrapper:
            fields[f"{name}_scale"] = Vector(FP32, 1, rows) if workload.per_channel else _ONE_VALUE
    return fields


def _outputs(workload: Workload) -> dict[str, Any]:
    m, n, d_format = workload.m, workload.n, workload.d_format
    plain = Matrix.compact(PLAIN_ELEMENTS.get(workload.d_dtype, BF16), m, n, workload.transposed)
    fields: dict[str, Any] = {"d": plain}
    if workload.backward:
        fields["grad"] = Matrix.compact(BF16, m, n)
        fields["dprob"] = Vector(FP32, workload.l, 1 if workload.l > 1 else m)  # a contiguous (M, 1, L)
    else:
        fields["c"] = plain
    if d_format:
        fields |= {"d": Matrix.compact(d_format.element, m, n), "sfd": Scales.swizzled(d_format, m, n)}
    elif workload.has_wrapper and workload.grouping == "contiguous":
        fields["amax"] = _FOR_EACH_BATCH
    elif workload.has_wrapper and workload.element == E2M1:
        fields["amax"] = _ONE_VALUE
    return fields


def _factors(workload: Workload) -> dict[str, Any]:
    fields = {"prob": Vector(FP32, 1, workload.m)}
    if workload.bias:
        fields["bias"] = Vector(BF16, 1, workload.n)
    if workload.has_wrapper and workload.grouping == "contiguous":
        fields["alpha"] = _FOR_EACH_BATCH
    if workload.has_wrapper and workload.d_format:
        fields["norm_const"] = _ONE_VALUE
    if workload.d_format and workload.d_format.scale == E4M3:
        fields["d_scale"] = _ONE_VALUE
    return fields


def _shared_by_batches(described: Any) -> Any:
    if isinstance(described, Vector):
        return replace(described, batch_stride=0)
    return replace(described, strides=(*described.strides[:-1], 0))
