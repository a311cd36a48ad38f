"""The kinds of row: a GEMM against its peers, `quantize` against a copy, and the host's time for a call."""

import functools
import statistics
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from cudnn_srelu import api
from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.engines import Knobs
from cudnn_srelu.formats import FORMATS
from cudnn_srelu.measure.accuracy import Expected, Mismatch
from cudnn_srelu.measure.bench import peers
from cudnn_srelu.measure.bench.limits import Limits
from cudnn_srelu.measure.inputs import Inputs, call_once
from cudnn_srelu.measure.machine import local_device
from cudnn_srelu.measure.progress import describe_failure
from cudnn_srelu.measure.timing import Recording, cold_copies, time_in_turn
from cudnn_srelu.measure.workload import Workload

# What a case compiles, each under a key that is equal for equal compilations.
Compilations = dict[Hashable, Callable[[], Any]]

_CALLS_IN_A_BURST = 50  # few enough that the GPU's queue never fills and blocks the host
_BURSTS = 9
_ROWS_QUANTIZED_ON_THE_CPU = 256


@dataclass
class Row:
    """Everything is by contender. "ours" is our call, and "baseline" our call on the workload it is compared with."""

    engine: str | None = None
    knobs: Knobs | None = None
    microseconds: dict[str, float] = field(default_factory=dict)
    speedup: dict[str, float] = field(default_factory=dict)  # a contender's time over ours
    error: dict[str, float] = field(default_factory=dict)  # the largest error of D over its largest value
    limit: dict[str, Any] | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def attempt(self, contender: str) -> Iterator[None]:
        try:
            yield
        except peers.Skipped as reason:
            self.skipped[contender] = str(reason)
        except Exception as error:
            self.failed[contender] = describe_failure(error)

    def time(self, recordings: dict[str, Recording], seconds: float) -> None:
        self.microseconds = time_in_turn(recordings, seconds)
        if ours := self.microseconds.get("ours"):
            self.speedup = {name: theirs / ours for name, theirs in self.microseconds.items() if name != "ours"}


@dataclass(frozen=True)
class GemmCase:
    workload: Workload
    baseline: Workload | None = None
    with_peers: bool = True

    def __str__(self) -> str:
        return str(self.workload)

    def compilations(self) -> Compilations:
        workload = self.workload
        tasks: Compilations = {each: functools.partial(call_once, each) for each in (workload, self.baseline) if each}
        if self.with_peers:
            shape = (sum(workload.row_counts()), workload.n)
            tasks[shape] = functools.partial(peers.compile_epilogue, *shape)
            if "humming" in peers.peers_of(workload):
                tasks["humming", workload] = functools.partial(_call_humming_once, workload)
        return tasks

    def measure(self, row: Row, device: torch.device, limits: Limits, seconds: float) -> None:
        inputs = Inputs(self.workload, device)
        expected = Expected(inputs)
        recordings = {}

        def enter(name: str, recording: Recording, against: Expected, peer: bool = False) -> None:
            row.error[name] = against.check_replay(recording, peer)
            recordings[name] = recording

        with row.attempt("ours"):
            recording, selection = inputs.record()
            row.engine, row.knobs = selection.engine, dict(selection.knobs)
            enter("ours", recording, expected)
        if self.baseline:
            with row.attempt("baseline"):
                other = Inputs(self.baseline, device)
                enter("baseline", other.record()[0], Expected(other))
        for index, (name, make_gemms) in enumerate(peers.peers_of(self.workload).items() if self.with_peers else ()):
            with row.attempt(name):
                gemms = make_gemms(inputs)
                enter(name, Recording(peers.with_epilogue(gemms, inputs), device), expected, peer=True)
                if index == 0:
                    recordings[f"bare_{name}"] = Recording(gemms, device)
        row.time(recordings, seconds)
        if "ours" in recordings:
            row.limit = limits.share_of_gemm(row.microseconds["ours"], inputs, recordings["ours"].result)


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
        inputs = Inputs(self.workload, device)
        recording, selection = inputs.record(cold=False)
        row.engine, row.knobs = selection.engine, dict(selection.knobs)
        row.error["wrapper"] = Expected(inputs).check_replay(recording)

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
        small = torch.ones((64, 64), dtype=torch.bfloat16, device=device)
        calls["torch.mm"] = functools.partial(torch.mm, small, small)  # a yardstick, since hosts differ severalfold
        row.microseconds = {name: _host_microseconds(call, device) for name, call in calls.items()}


Case = GemmCase | QuantizeCase | HostCase


def _host_microseconds(call: Callable[[], Any], device: torch.device) -> float:
    length = _CALLS_IN_A_BURST if device.type == "cuda" else 1
    bursts = []
    for _ in range(_BURSTS):
        start = time.perf_counter()
        for _ in range(length):
            call()
        bursts.append(1e6 * (time.perf_counter() - start) / length)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return statistics.median(bursts)


def _call_humming_once(workload: Workload) -> None:
    peers.peers_of(workload)["humming"](Inputs(workload, local_device()))[0]()
