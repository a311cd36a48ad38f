"""Recovers a Problem from a user's `cudnn.pygraph`.

Each tensor is given the value that it holds, in a normal form, so the way that the graph spells it does not matter.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cudnn_srelu.formats import BF16, E2M1, E4M3, E5M2, FP16, FP32, ceil_div
from cudnn_srelu.graph.declarations import Axes
from cudnn_srelu.graph.layouts import (
    Misfit,
    broadcasts,
    declaration_of,
    element_called,
    element_of,
    matrix_of,
    scales_of,
    vector_of,
)
from cudnn_srelu.problem import Problem

Tensor = Any  # a cudnn.Tensor; this module needs no import of the frontend

X_FACTORS = ("alpha", "a_scale", "b_scale")
D_FACTORS = ("prob", "norm_const")
QUANTIZER_FACTORS = ("norm_const", "d_scale")
FP8 = (E4M3, E5M2)


class Recognized(NamedTuple):
    problem: Problem
    tensors: dict[str, Tensor]  # by role
    host_factors: tuple[Tensor, ...]  # passed by value; alpha is their product
    exponents: list[Tensor]  # passed by value; each must be 2
    rectify: bool  # the graph ends at relu(X), which is the problem's D with its negative values cleared


class GraphOperand(NamedTuple):
    data: Tensor
    scales: Tensor | None = None
    block: int = 0


@dataclass(frozen=True)
class Value:
    """Stands for `relu(X) ** power`, or X if `power` is 0, times the factors of D.

    `terms` holds the vectors applied so far.
    """

    terms: dict[str, Tensor] = field(default_factory=dict)
    host_factors: tuple[Tensor, ...] = ()
    power: int = 0
    closed: frozenset[str] = field(default=frozenset(), compare=False)  # terms that can no longer join

    def without(self, *names: str) -> "Value":
        return replace(self, terms={name: tensor for name, tensor in self.terms.items() if name not in names})

    def closing(self, *names: str) -> "Value":
        return replace(self, closed=self.closed.union(names))

    @property
    def x(self) -> "Value":
        return replace(self.without("prob", *QUANTIZER_FACTORS), power=0)


class Output(NamedTuple):
    node: Any
    tensor: Tensor
    value: Value


def recognize(graph: Any) -> Recognized:
    """Reads the fusion from a graph, or raises a `ValueError` naming the first node that does not fit.

    The graph is left as it is.
    """
    reader = _GraphReader(graph.nodes)
    for node in graph.nodes:
        with _blaming(node):
            reader.read(node)
    return reader.result()


@contextlib.contextmanager
def _blaming(node: Any) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise ValueError(f"node {node.name!r} ({_op(node)}) does not fit GEMM + sReLU: {misfit}") from None


def _op(node: Any) -> str:
    op = node.params["mode"] if node.node_type.name == "POINTWISE" else node.node_type.name.lower()
    return {"scale": "mul", "bias": "add"}.get(op, op)


class _GraphReader:
    def __init__(self, nodes: list[Any]) -> None:
        self.values: dict[Tensor, Value | GraphOperand | Tensor] = {}
        self.problem: Problem | None = None
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[str, Any] = {}
        self.exponents: list[Tensor] = []
        self.matrices: list[Output] = []
        self.amax: Output | None = None
        # Once a value is stored as C, or reduced to amax, a later factor must not be taken for a part of it.
        self.stored = _sources(nodes, {each for node in nodes for each in node.outputs.values() if not each.is_virtual})
        self.reduced = _sources(nodes, {node.inputs["input"] for node in nodes if _op(node) == "reduction"})

    def read(self, node: Any) -> None:
        op = _op(node)
        reader = getattr(self, f"_read_{op}", None)
        if reader is None:
            raise Misfit("the fusion has no such operation")
        if op != "block_scale_dequantize" and node.compute_data_type and element_called(node.compute_data_type) != FP32:
            raise Misfit("it does not compute in fp32")
        inputs = [self._value_of(tensor) for tensor in node.inputs.values()]
        value, tensor = reader(node, *inputs), next(iter(node.outputs.values()))
        if not tensor.is_virtual and op != "reduction":
            if not isinstance(value, Value):
                raise Misfit("its result is an output, and only C, D, their scales and amax can be")
            self.matrices.append(Output(node, tensor, value))
        if isinstance(value, Value):
            value = value.closing(*X_FACTORS, "bias") if tensor in self.stored else value
            value = value.closing(*X_FACTORS, "bias", "prob") if tensor in self.reduced else value
        if op not in ("reduction", "block_scale_quantize"):
            self.values[tensor] = value

    def _value_of(self, tensor: Tensor) -> Any:
        if tensor not in self.values:
            if tensor.is_virtual or tensor in self.stored:
                raise Misfit(f"nothing follows from {tensor.name!r} in the fusion")
            return tensor
        value = self.values[tensor]
        if element_of(tensor) not in ((FP32, BF16) if isinstance(value, GraphOperand) else (FP32,)):
            raise Misfit(f"its input {tensor.name!r} is rounded; keep that fp32, and cast an output with identity")
        return value

    def _read_identity(self, node: Any, value: Any) -> Any:
        return value

    def _read_block_scale_dequantize(self, node: Any, data: Any, scales: Any) -> GraphOperand:
        sizes = node.params["block_size"]
        sizes = [sizes] if isinstance(sizes, int) else sizes
        if not (_is_input(data) and _is_input(scales)) or node.params.get("is_negative_scale"):
            raise Misfit("only an input is dequantized, by plain scales")
        if math.prod(sizes) != max(sizes):
            raise Misfit(f"its blocks are {list(sizes)}, not runs along the contraction")
        return GraphOperand(data, scales, max(sizes))

    def _read_matmul(self, node: Any, *operands: Any) -> Value:
        if self.problem or any(isinstance(each, Value) for each in operands):
            raise Misfit("the fusion has one matmul, of two inputs")
        a, b = (each if isinstance(each, GraphOperand) else GraphOperand(each) for each in operands)
        left, right = declaration_of(a.data), declaration_of(b.data).transposed()
        a_fits = a.scales is not None or left.element in ((BF16, FP16) if b.scales else FP8)
        if not a_fits or not (b.scales or (a.scales is None and right.element in FP8)):
            raise Misfit("its operands are neither block-scaled, nor FP8, nor 16-bit by block-scaled")
        l, m, n, k = max(left.dim[0], right.dim[0]), left.dim[1], right.dim[1], left.dim[2]
        for name, operand, declared, size in (("a", a, left, (l, m, k)), ("b", b, right, (l, n, k))):
            self._bind(name, operand.data, matrix_of(declared, size))
            if operand.scales is not None:
                scales = declaration_of(operand.scales)
                scales = scales.transposed() if name == "b" else scales
                self._bind(f"sf{name}", operand.scales, scales_of(scales, size, declared.element, operand.block))
        self.problem = Problem(m, n, k, l, d=self.layouts["a"], **self.layouts)
        return Value()

    def _read_mul(self, node: Any, *inputs: Any) -> Value:
        if all(isinstance(each, Value) for each in inputs):
            return _square(*inputs)
        value, factor = _value_and_input(inputs)
        if not factor.is_pass_by_value:
            return self._join(value, factor, (*X_FACTORS, *D_FACTORS))
        if value.power or "bias" in value.terms or math.prod(factor.dim) != 1:
            raise Misfit(f"{factor.name!r} is passed by value, which only alpha can be")
        return replace(value, host_factors=(*value.host_factors, factor))

    def _read_add(self, node: Any, *inputs: Any) -> Value:
        return self._join(*_value_and_input(inputs), ("bias",)).closing(*X_FACTORS)

    def _read_div(self, node: Any, value: Any, divisor: Any) -> Value:
        if not isinstance(value, Value):
            raise Misfit("only D is divided")
        return self._join(*_value_and_input((value, divisor)), ("d_scale",))

    def _read_relu(self, node: Any, value: Any) -> Value:
        if any(node.params.get(name) for name in ("negative_slope", "lower_clip")) or "upper_clip" in node.params:
            raise Misfit("it is leaky or clipped")
        if not isinstance(value, Value) or value != value.x:
            raise Misfit("its input is not the scaled product")
        return replace(value, power=1).closing(*X_FACTORS, "bias")

    def _read_pow(self, node: Any, base: Any, exponent: Any) -> Value:
        if not (isinstance(base, Value) and _is_input(exponent) and exponent.is_pass_by_value):
            raise Misfit("its exponent must be 2, passed by value")
        if exponent.pass_by_value not in (None, 2):
            raise Misfit(f"its exponent is {exponent.pass_by_value}, not 2")
        self.exponents.append(exponent)
        return _square(base, base)

    def _read_reduction(self, node: Any, value: Any, *group_offsets: Any) -> None:
        tensor = node.outputs["OUT_0"]
        if self.amax or group_offsets or node.params["mode"].name != "AMAX" or not isinstance(value, Value):
            raise Misfit("the one reduction is the amax of D")
        if not tensor.is_virtual:
            self._bind("amax", tensor, vector_of(declaration_of(tensor), self._extent("amax"), may_be_narrow=False))
            self.amax = Output(node, tensor, value)

    def _read_block_scale_quantize(self, node: Any, value: Any, *others: Any) -> Value:
        data, scales = node.outputs.values()
        along_n = node.params.get("axis") in (None, -1, 2) and not node.params.get("transpose")
        if others or not along_n or not isinstance(value, Value) or data.is_virtual or scales.is_virtual:
            raise Misfit("only D is quantized, along N, into two outputs")
        size, block = self._extent("d"), node.params["block_size"]
        declared = declaration_of(scales, (*size[:2], ceil_div(size[2], block)))
        self._bind("sfd", scales, scales_of(declared, size, element_of(data), block))
        return value

    def _join(self, value: Value, tensor: Tensor, names: tuple[str, ...]) -> Value:
        """Applies `tensor` as the term that it is named after, or else the first of `names` that is free and fits."""
        if tensor.is_pass_by_value:
            raise Misfit(f"{tensor.name!r} is passed by value, which only alpha can be")
        declared = declaration_of(tensor)
        free = [name for name in names if name not in value.closed and name not in value.terms]
        fitting = [name for name in free if broadcasts(declared, self._extent(name))]
        if not fitting:
            raise Misfit(f"the fusion has no term like {tensor.name!r}, of dims {list(declared.dim)}, at this point")
        name = tensor.name if tensor.name in fitting else fitting[0]
        self._vector(name, tensor)
        joined = replace(value, terms={**value.terms, name: tensor})
        return joined if name in X_FACTORS else joined.closing("bias")

    def _vector(self, name: str, tensor: Tensor) -> Any:
        return vector_of(declaration_of(tensor), self._extent(name), may_be_narrow=name in ("prob", "bias"))

    def _extent(self, name: str) -> Axes:
        assert self.problem is not None
        return self.problem.extent(name)

    def _bind(self, name: str, tensor: Tensor, layout: Any) -> None:
        if name in self.tensors:
            raise Misfit(f"the fusion has only one {name}")
        self.tensors[name], self.layouts[name] = tensor, layout

    def _bind_output(self, name: str, output: Output) -> None:
        size = self._extent(name)
        declared = declaration_of(output.tensor, size)
        matrix = matrix_of(declared, size)
        packable = _op(output.node) == "block_scale_quantize" and not matrix.column_major
        if declared.dim != size or matrix.element not in (FP32, BF16, FP16, *FP8, *[E2M1] * packable):
            raise Misfit(f"its output cannot be {matrix.element.name} of dims {list(declared.dim)}")
        self._bind(name, output.tensor, matrix)

    def result(self) -> Recognized:
        if self.problem is None or not self.matrices:
            raise ValueError("the graph does not fit GEMM + sReLU: it has no matmul whose result reaches an output")
        d = max(reversed(self.matrices), key=_depth)
        quantized = _op(d.node) == "block_scale_quantize"
        for output in self.matrices:
            with _blaming(output.node):
                if output is not d and output.value != d.value.x:
                    raise Misfit("its output is neither C nor D")
                self._bind_output("d" if output is d else "c", output)
        with _blaming(d.node):
            if not quantized and d.value != d.value.without(*QUANTIZER_FACTORS):
                raise Misfit("D is normalized but not quantized")
            if d.value.power == 1 and (quantized or self.amax or d.value.terms != d.value.x.terms):
                raise Misfit("it goes on from a ReLU that is not squared")
        if self.amax and self.amax.value != d.value.without(*QUANTIZER_FACTORS):
            with _blaming(self.amax.node):
                raise Misfit("it is not the amax of D")
        for name, tensor in d.value.terms.items():
            self._bind(name, tensor, self._vector(name, tensor))
        problem = replace(self.problem, activation="srelu" if d.value.power == 2 else "none", **self.layouts)
        return Recognized(problem, self.tensors, d.value.host_factors, self.exponents, rectify=d.value.power == 1)


def _depth(output: Output) -> tuple[int, ...]:
    """Ranks an output by how much has been done to it. D ranks highest."""
    value, quantized = output.value, _op(output.node) == "block_scale_quantize"
    return quantized, value.power, len(value.terms), output.tensor.name == "d"


def _square(left: Value, right: Value) -> Value:
    """Returns the product of relu(X) and either itself or X."""
    factors = [each.terms.keys() - each.x.terms.keys() for each in (left, right)]
    if left.x != right.x or max(left.power, right.power) != 1 or factors[0] & factors[1]:
        raise Misfit("the only product of two computed tensors is the square of the ReLU")
    return replace(left, terms=left.terms | right.terms, power=2, closed=left.closed | right.closed)


def _value_and_input(inputs: tuple[Any, ...]) -> tuple[Value, Tensor]:
    value, other = sorted(inputs, key=lambda each: not isinstance(each, Value))
    if not (isinstance(value, Value) and _is_input(other)):
        raise Misfit("it does not combine the product with an input")
    return value, other


def _is_input(each: Any) -> bool:
    return not isinstance(each, Value | GraphOperand)


def _sources(nodes: list[Any], tensors: set[Tensor]) -> set[Tensor]:
    """Returns `tensors`, and the computed ones that reach them through identity nodes."""
    computed = {each for node in nodes for each in node.outputs.values()}
    for node in reversed(nodes):
        if _op(node) == "identity" and node.outputs["OUT_0"] in tensors:
            tensors |= {node.inputs["IN_0"]} & computed
    return tensors
