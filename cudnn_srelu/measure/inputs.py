"""Tensors for a workload, the public call that takes them, and that call's Problem."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from cudnn_srelu import api
from cudnn_srelu.api.quantize import empty_parts, quantize
from cudnn_srelu.dispatch.observers import dry_run, record
from cudnn_srelu.engines import Knobs
from cudnn_srelu.formats import E4M3, FORMATS, BlockScaledTensor
from cudnn_srelu.measure.machine import local_device
from cudnn_srelu.measure.timing import Recording, cold_copies
from cudnn_srelu.measure.workload import PLAIN_ELEMENTS, Workload
from cudnn_srelu.planning import Selection, pinned
from cudnn_srelu.planning.active import allowing_fp8
from cudnn_srelu.problem import Problem

Shape = tuple[int, ...]


class Pin(NamedTuple):
    engine: str
    knobs: Knobs | None = None
    exact: bool = False


class Outputs(NamedTuple):
    """Holds a call's results. C and a plain D are `(L, M, N)`."""

    d: torch.Tensor | BlockScaledTensor
    c: torch.Tensor | None = None
    amax: torch.Tensor | None = None
    dprob: torch.Tensor | None = None


@dataclass(frozen=True)
class Operand:
    """Holds `(L, rows, K)` values. Only plain FP8 has a `scale`."""

    stored: Any  # a BlockScaledTensor or a plain tensor
    scale: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        stored = self.stored
        return stored.data.nbytes + stored.scales.nbytes if isinstance(stored, BlockScaledTensor) else stored.nbytes

    def clone(self) -> "Operand":
        stored = self.stored
        if not isinstance(stored, BlockScaledTensor):
            return replace(self, stored=_clone(stored))
        return replace(self, stored=replace(stored, data=_clone(stored.data), scales=_clone(stored.scales)))

    def blocks(self, batch: int) -> BlockScaledTensor:
        stored, one = self.stored, slice(batch, batch + 1)
        return replace(stored, data=stored.data[..., one], scales=stored.scales[..., one], batched=False)

    def values(self, batch: int, dtype: torch.dtype) -> torch.Tensor:
        stored = self.stored
        if isinstance(stored, BlockScaledTensor):
            return self.blocks(batch).dequantize(dtype)
        values = stored[batch].to(dtype)
        return (
            values if self.scale is None else values * (self.scale[batch, :, None] if self.scale.ndim else self.scale)
        )


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """Clones a tensor as bytes, since torch has few kernels for the narrow types."""
    return tensor.view(torch.uint8).clone().view(tensor.dtype)


class Inputs:
    """Makes seeded Gaussian data on the device. Global scales are 1, so that bf16 holds every operand exactly."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        # A power of two near K^-1/2 keeps C near 1, and a peer can fold it into A for free.
        self.alpha = 2.0 ** -(workload.k.bit_length() // 2)

        rows = (workload.row_batches, workload.m)
        a = self._gaussian((*rows, workload.k), squared=workload.squared_a)
        self.a = Operand(a.to(PLAIN_ELEMENTS[workload.a_dtype].dtype)) if workload.a_dtype else self._operand(a)
        self.b = self._operand(self._gaussian((workload.l, workload.n, workload.k)))
        self.prob = self._probabilities(rows)
        self.bias = self._gaussian((workload.l, workload.n)) if workload.bias else None
        self.grad = self._gaussian((*rows, workload.n)) if workload.backward else None
        self.group_rows = self._group_rows()
        self._one = torch.ones((), device=device)

    @functools.cached_property
    def counts(self) -> list[int]:
        return self.workload.row_counts()

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(0)

    def _gaussian(self, shape: Shape, squared: bool = False) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.bfloat16, device=self.device)
        return values.relu().square() if squared else values

    def _probabilities(self, shape: Shape) -> torch.Tensor:
        return 0.25 + torch.rand(shape, generator=self._generator, device=self.device)

    def _group_rows(self) -> torch.Tensor:
        rows = itertools.accumulate(self.counts) if self.workload.grouping == "contiguous" else self.counts
        return torch.tensor(list(rows), dtype=torch.int32, device=self.device)

    def _as_fp8(self, values: torch.Tensor) -> Operand:
        peak = values.abs().amax(dim=-1) if self.workload.per_channel else values.abs().amax()
        scale = peak.float().clamp(min=1e-6) / E4M3.largest
        return Operand(E4M3.encode(values.float() / scale[..., None]), scale)

    def _as_blocks(self, values: torch.Tensor) -> BlockScaledTensor:
        format = self.workload.format
        return quantize(values, format, global_scale=1.0 if format == "nvfp4" else None)

    def _operand(self, values: torch.Tensor) -> Operand:
        workload = self.workload
        if workload.format == "fp8":
            return self._as_fp8(values)
        stored = self._as_blocks(values)
        if workload.transposed and workload.element.bits == 8:
            rows_first = stored.data.view(torch.uint8).permute(2, 1, 0).contiguous().permute(2, 1, 0)
            stored = replace(stored, data=rows_first.view(stored.data.dtype))
        return Operand(stored)

    def groups(self) -> Iterator[tuple[int, int, slice]]:
        """Yields, for each batch of B that has rows, its index, the batch of A that holds them, and which they are."""
        start = 0
        for batch, count in enumerate(self.counts):
            if count and self.workload.grouping == "contiguous":
                yield batch, 0, slice(start, start + count)
            elif count:
                yield batch, batch, slice(0, count)
            start += count

    def valid_rows(self, by_row: torch.Tensor) -> torch.Tensor:
        """Returns the rows of an `(L, M, ...)` tensor that belong to a batch, one after another."""
        if self.workload.grouping == "masked":
            return torch.cat([by_row[batch, rows] for _, batch, rows in self.groups()])
        return by_row.flatten(0, 1)

    def copies_of(self, weights: Any, nbytes: int) -> list[Any]:
        """Returns `weights` and enough clones to defeat the cache, given that idle experts are not read."""
        copies = cold_copies(nbytes * len(list(self.groups())) // self.workload.l, self.device)
        return [weights, *(weights.clone() for _ in range(copies - 1))]

    def record(self, pin: Pin | None = None, cold: bool = True) -> tuple[Recording, Selection]:
        """Returns our call, ready to replay, and the plan that it runs on."""
        calls = [self.call(b, pin) for b in (self.copies_of(self.b, self.b.nbytes) if cold else [self.b])]
        with record() as launches:
            calls[0]()
        _, _, selection = launches[-1]
        return Recording(calls, self.device, capture=selection.engine != "reference"), selection

    def call(self, b: Operand, pin: Pin | None = None) -> Callable[[], Outputs]:
        run = self.wrapper_call(b) if self.workload.has_wrapper else self.plain_call(b)
        outputs = self._wrapper_outputs if self.workload.has_wrapper else self._plain_outputs
        by_config = self.workload.allow_fp8 and self.workload.has_wrapper  # a wrapper has no such argument

        def call() -> Outputs:
            with pinned(*pin) if pin else nullcontext(), allowing_fp8() if by_config else nullcontext():
                return outputs(run())

        return call

    def wrapper_call(self, b: Operand) -> functools.partial[Any]:
        workload = self.workload
        major = "m" if workload.transposed else "n"
        shared = {
            "a_tensor": self.a.stored.data,
            "b_tensor": b.stored.data,
            "sfa_tensor": self.a.stored.scales,
            "sfb_tensor": b.stored.scales,
            "prob_tensor": self.prob[..., None].permute(1, 2, 0),
            "d_dtype": E4M3.dtype if workload.d_format else workload.c_dtype,
            "norm_const_tensor": self._one.view(1) if workload.d_format else None,
            "sf_vec_size": FORMATS[workload.format].block,
        }
        call: Callable[..., Any]
        own: dict[str, Any]
        if self.grad is not None:
            call = api.gemm_dsrelu_wrapper_sm100
            own = {"c_tensor": self.grad.permute(1, 2, 0), "alpha": self.alpha}
        elif workload.grouping == "contiguous":
            call = api.grouped_gemm_srelu_wrapper_sm100
            alphas = torch.full((workload.l,), self.alpha, device=self.device)
            own = {"padded_offsets": self.group_rows, "alpha_tensor": alphas, "c_dtype": workload.c_dtype}
        else:
            call = api.gemm_srelu_wrapper_sm100
            own = {"alpha": self.alpha, "c_major": major, "c_dtype": workload.c_dtype, **self._masking()}
        return functools.partial(call, **shared, **own)

    def plain_call(self, b: Operand) -> functools.partial[Any]:
        workload = self.workload
        a, a_scale, prob = self.a.stored, self.a.scale, self.prob
        if workload.grouping == "contiguous":
            a = replace(a, batched=False) if isinstance(a, BlockScaledTensor) else a[0]
            a_scale, prob = a_scale[0] if a_scale is not None and a_scale.ndim else a_scale, prob[0]
        return functools.partial(
            api.gemm_srelu,
            a,
            b.stored,
            prob=prob,
            alpha=self.alpha,
            bias=self.bias,
            activation=None if workload.activation == "none" else "srelu",
            out_dtype=None if workload.d_format else workload.c_dtype,
            out_format=workload.d_dtype if workload.d_format else None,
            out_global_scale=self._one if workload.d_dtype == "nvfp4" else None,
            a_scale=a_scale,
            b_scale=b.scale,
            offsets=self.group_rows if workload.grouping == "contiguous" else None,
            return_c=True,
            allow_fp8=workload.allow_fp8,
            **self._masking(),
        )

    def _masking(self) -> dict[str, Any]:
        masked = self.workload.grouping == "masked"
        return {"masked_m": self.group_rows, "expected_m": self.workload.expected_m} if masked else {}

    def _wrapper_outputs(self, result: Any) -> Outputs:
        d, c = result["d_tensor"], result.get("c_tensor")
        if self.workload.d_format:
            d = BlockScaledTensor(d, result["sfd_tensor"], self._one, self.workload.d_dtype, batched=True)
        else:
            d = d.permute(2, 0, 1)
        dprob = result["dprob_tensor"][:, 0].t() if self.workload.backward else None
        return Outputs(d, None if c is None else c.permute(2, 0, 1), result["amax_tensor"], dprob)

    def _plain_outputs(self, result: Any) -> Outputs:
        c, d = result
        shape = (self.workload.row_batches, self.workload.m, self.workload.n)
        return Outputs(replace(d, batched=True) if self.workload.d_format else d.view(shape), c.view(shape))


class _MetaInputs(Inputs):
    """Makes the same tensors with no memory: they may not fit this machine, or be meant for another GPU."""

    def _gaussian(self, shape: Shape, squared: bool = False) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device)

    def _probabilities(self, shape: Shape) -> torch.Tensor:
        return torch.empty(shape, device=self.device)

    def _group_rows(self) -> torch.Tensor:
        return torch.empty(self.workload.l, dtype=torch.int32, device=self.device)

    def _as_fp8(self, values: torch.Tensor) -> Operand:
        scale = torch.empty(values.shape[:-1] if self.workload.per_channel else (), device=self.device)
        return Operand(values.to(E4M3.dtype), scale)

    def _as_blocks(self, values: torch.Tensor) -> BlockScaledTensor:
        format = FORMATS[self.workload.format]
        data, scales, global_scale = empty_parts(values, format.name, None)
        data, scales = data.view(format.element.dtype), scales.view(format.scale.dtype)
        return BlockScaledTensor(data, scales, global_scale, format.name, batched=True)


def problem_of(workload: Workload, exact: bool = False) -> Problem:
    """Returns the Problem that validation makes of the workload's call. Nothing is allocated or launched."""
    inputs = _MetaInputs(workload, torch.device("meta"))
    with dry_run(accepts_meta=True) as calls:
        inputs.call(inputs.b)()
    ((problem, _),) = calls
    return replace(problem, exact=exact, allow_fp8=workload.allow_fp8)


def call_once(workload: Workload, pin: Pin | None = None) -> None:
    inputs = Inputs(workload, local_device())
    inputs.call(inputs.b, pin)()
