"""What the driver is given, call after call. A recorder stands in for it."""

import ctypes
import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cudnn_srelu.measure.problems import problem_of
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.problem import KNOWN_GPUS, Tensors

compiler = pytest.importorskip("cudnn_srelu.jit.compiler")
driver = pytest.importorskip("cudnn_srelu.jit.driver")
hopper = pytest.importorskip("cudnn_srelu.engines.hopper")


def read(format, address):
    return struct.unpack(format, ctypes.string_at(address, struct.calcsize(format)))


def write_address(target, address, *_):
    ctypes.c_uint64.from_address(target).value = address
    return 0


def received(launch, parameters):
    """The addresses and alpha among a kernel's parameters. A map is followed by its shape and strides."""
    cells = iter(read(f"{compiler.parameter_count(launch.binary)}Q", parameters))
    for argument in launch.arguments:
        cell = next(cells)
        if isinstance(argument, compiler.TensorMap):
            assert cell % 128 == 0
            assert tuple(read("i", next(cells))[0] for _ in range(2)) == argument.shape
            assert [read("q", next(cells))[0] for _ in range(2)] == [argument.pitch, 1]
        if isinstance(argument, compiler.Pointer | compiler.TensorMap):
            yield getattr(argument, "base", argument), read("Q", cell)[0]
        elif argument is compiler.ALPHA:
            yield "alpha", read("f", cell)[0]


def test_every_launch_gets_its_own_addresses_stream_and_alpha(monkeypatch):
    seen = []

    def record(config, function, parameters, extra):
        launch = plan.launches[len(seen) % len(plan.launches)]
        blocks, *_, stream, _, attributes = read("7I2QI", config.value)
        assert (blocks, attributes, extra.value) == (launch.blocks, 1, None)
        seen.append((stream, dict(received(launch, parameters.value))))
        return 0

    library = SimpleNamespace(cuLaunchKernelEx=record, cuTensorMapReplaceAddress=write_address)
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(driver, "encode_tensor_map", write_address)
    monkeypatch.setattr(driver, "ensure_context", lambda index: None)
    monkeypatch.setattr(driver, "load_kernel", lambda *_: 1)
    problem, device = problem_of(Workload("nvfp4", 16, 4096, 7168)), replace(KNOWN_GPUS[90], index=0)
    plan = hopper.build(problem, device, hopper.candidates(problem, device)[0])

    addresses = [slot + 1 << 32 for slot in range(len(Tensors._fields) + 1)]
    moves = [(None, 0, 1.0), (None, 0, 0.5), (None, 7, 0.5), *((slot, 7, 2.0) for slot in plan.slots), (None, 0, 2.0)]
    for moved, stream, alpha in moves:
        if moved is not None:
            addresses[moved] += 4096
        *tensors, workspace = (SimpleNamespace(data_ptr=address.__int__) for address in addresses)
        seen.clear()
        plan.launch(tensors, alpha, workspace, stream)
        assert [each for each, _ in seen] == [stream, stream]
        assert seen[-1][1].pop("alpha") == alpha
        for _, pointers in seen:
            assert pointers
            assert pointers == {each: addresses[each.slot] + each.offset for each in pointers}
