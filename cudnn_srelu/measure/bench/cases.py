"""The kinds of row: a GEMM against its peers, `quantize` against a copy, and the host's time for a call."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from cudnn_srelu import api
from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.formats import FORMATS
from cudnn_srelu.measure.accuracy import Expected, Mismatch
from cudnn_srelu.measure.bench import peers
from cudnn_srelu.measure.bench.limits import Limits
from cudnn_srelu.measure.bench.row import Compilations, Row
from cudnn_srelu.measure.inputs import Inputs, call_once
from cudnn_srelu.measure.machine import local_device
from cudnn_srelu.measure.timing import Recording, cold_copies, host_microseconds, yardstick
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning.active import allowing_fp8
from cudnn_srelu.planning.explanation import rounds_to_fp8

_ROWS_QUANTIZED_ON_THE_CPU = 256


@dataclass(frozen=True)
class GemmCase:
    workload: Workload
    baseline: Workload | None = None
    with_peers: bool = True
    with_humming: bool = True

    def __str__(self) -> str:
        return str(self.workload)

    def _peers(self) -> dict[str, Callable[[Inputs], list[peers.Gemm]]]:
        every = peers.peers_of(self.workload) if self.with_peers else {}
        return {name: peer for name, peer in every.items() if self.with_humming or name != "humming"}

    def compilations(self) -> Compilations:
        workload = self.workload
        tasks: Compilations = {each: functools.partial(call_once, each) for each in (workload, self.baseline) if each}
        if self.with_peers:
            shape = (sum(workload.row_counts()), workload.n)
            tasks[shape] = functools.partial(peers.compile_epilogue, *shape)
            if "humming" in self._peers():
                tasks["humming", workload] = functools.partial(_call_humming_once, workload)
        return tasks

    def measure(self, row: Row, device: torch.device, limits: Limits, seconds: float) -> None:
        inputs = Inputs(self.workload, device)
        expected = functools.cache(functools.partial(Expected, inputs))
        recordings = {}

        def enter(name: str, recording: Recording, against: Expected, peer: bool = False) -> None:
            row.error[name] = against.check_replay(recording, peer)
            recordings[name] = recording

        def enter_ours() -> None:
            recording, selection = inputs.record()
            row.engine, row.knobs = selection.engine, dict(selection.knobs)
            enter("ours", recording, expected(rounds_to_fp8(selection.knobs)))

        def enter_baseline(workload: Workload) -> None:
            other = Inputs(workload, device)
            recording, selection = other.record()
            enter("baseline", recording, Expected(other, rounds_to_fp8(selection.knobs)))

        def enter_peer(name: str, also_bare: bool) -> None:
            gemms = self._peers()[name](inputs)
            enter(name, Recording(peers.with_epilogue(gemms, inputs), device), expected(False), peer=True)
            if also_bare:
                recordings[f"bare_{name}"] = Recording(gemms, device)

        row.attempt("ours", enter_ours)
        if self.baseline:
            row.attempt("baseline", enter_baseline, self.baseline)
        for index, name in enumerate(self._peers()):
            row.attempt(name, enter_peer, name, index == 0)
        row.time(recordings, seconds)
        if "ours" in recordings:
            outputs, rounded = recordings["ours"].result, rounds_to_fp8(row.knobs or {})
            row.limit = limits.share_of_gemm(row.microseconds["ours"], inputs, outputs, rounded)


@dataclass(frozen=True)
class QuantizeCase:
    """Quantizes the workload's A from bf16."""

    workload: Workload
    global_scale: float | None = None

    def __str__(self) -> str:
        given = " global_scale given" if self.global_scale else ""
        return f"{self.workload.format} {self.workload.m}×{self.workload.k}{given}"

    def compilations(self) -> Compilations:
        return {self: self._record}

    def _record(self) -> tuple[Recording, torch.Tensor]:
        device = local_device()
        x = torch.randn((self.workload.m, self.workload.k), dtype=torch.bfloat16, device=device)
        scale = None if self.global_scale is None else torch.tensor(self.global_scale, device=device)
        copies = [x.clone() for _ in range(cold_copies(x.nbytes, device))]
        calls = [functools.partial(quantize, each, self.workload.format, global_scale=scale) for each in copies]
        return Recording(calls, device), x

    def measure(self, row: Row, device: torch.device, limits: Limits, seconds: float) -> None:
        ours, x = self._record()
        got, format = ours.result, self.workload.format
        scale = got.global_scale.cpu() if format == "nvfp4" else None
        wanted = quantize(x[:_ROWS_QUANTIZED_ON_THE_CPU].cpu(), format, global_scale=scale)
        if not torch.equal(got.dequantize()[:_ROWS_QUANTIZED_ON_THE_CPU].cpu(), wanted.dequantize()):
            raise Mismatch("the quantized values differ from the CPU's")
        row.time({"ours": ours}, seconds)
        row.limit = limits.share(row.microseconds["ours"], x.nbytes + got.data.nbytes + got.scales.nbytes)


@dataclass(frozen=True)
class HostCase:
    workload: Workload

    def __str__(self) -> str:
        return str(self.workload)

    def compilations(self) -> Compilations:
        return {self.workload: functools.partial(call_once, self.workload)}

    def measure(self, row: Row, device: torch.device, limits: Limits, seconds: float) -> None:
        with allowing_fp8() if self.workload.allow_fp8 else nullcontext():
            self._measure(row, device)

    def _measure(self, row: Row, device: torch.device) -> None:
        inputs = Inputs(self.workload, device)
        recording, selection = inputs.record(cold=False)
        row.engine, row.knobs = selection.engine, dict(selection.knobs)
        row.error["wrapper"] = Expected(inputs, rounds_to_fp8(selection.knobs)).check_replay(recording)

        wrapper = inputs.wrapper_call(inputs.b)
        outputs = wrapper()
        tensors = {name: wrapper.keywords[f"{name}_tensor"] for name in ("a", "b", "sfa", "sfb", "prob")}
        tensors |= {name: outputs[f"{name}_tensor"] for name in ("c", "d", "amax")}
        samples = {f"sample_{name}": tensor for name, tensor in tensors.items()}
        op = api.GemmSreluSm100(**samples, sf_vec_size=FORMATS[self.workload.format].block)
        op.check_support()
        op.compile()
        execute = functools.partial(op.execute, **{f"{name}_tensor": tensor for name, tensor in tensors.items()})
        calls = {"wrapper": wrapper, "execute": execute, "gemm_srelu": inputs.plain_call(inputs.b)}
        row.microseconds = {name: host_microseconds(call, device) for name, call in calls.items()}
        row.microseconds["torch.mm"] = yardstick(device)


def _call_humming_once(workload: Workload) -> None:
    peers.peers_of(workload)["humming"](Inputs(workload, local_device()))[0]()
