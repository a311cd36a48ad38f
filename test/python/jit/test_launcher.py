"""What the driver is given, call after call. A recorder stands in for it."""

import ctypes
import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cudnn_srelu.jit.tensor_maps import EncodedMap
from cudnn_srelu.measure.inputs import problem_of
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.problem import KNOWN_GPUS
from cudnn_srelu.problem.counts import Count, as_function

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
        elif isinstance(argument, compiler.Scalar):
            yield argument.name, read("f", cell)[0]
        elif isinstance(argument, Count):
            yield argument, read("i", cell)[0]
        else:
            assert read("i", cell)[0] == getattr(argument, "value", argument)
    assert [read("Q", cell)[0] for cell in cells] == [0, 0]  # Triton's scratch memory


def test_every_launch_gets_its_own_addresses_stream_alpha_and_row_count(monkeypatch):
    seen = []

    def record(config, function, parameters, extra):
        launch = plan.launches[len(seen) % len(plan.launches)]
        blocks, *_, stream, attribute, attributes = read("7I2QI", ctypes.addressof(config._obj))
        assert (blocks,) == as_function((launch.blocks,))(m)
        assert (attributes, read("i4xi", attribute), extra) == (1, (6, 1), None)
        seen.append((stream, dict(received(launch, ctypes.addressof(parameters._obj)))))
        return 0

    def retarget(target, address):
        return write_address(target.value, address.value)

    library = SimpleNamespace(cuLaunchKernelEx=record, cuTensorMapReplaceAddress=retarget)
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(driver, "encode_tensor_map", write_address)
    monkeypatch.setattr(driver, "ensure_context", lambda index: None)
    monkeypatch.setattr(driver, "load_kernel", lambda *_: 1)
    problem, device = problem_of(Workload("nvfp4", 300, 4096, 7168)), replace(KNOWN_GPUS[90], index=0)
    plan = hopper.build(problem, device, hopper.candidates(problem, device)[0])
    assert plan.row_counts == range(289, 305)

    addresses = {name: number << 32 for number, name in enumerate([*plan.tensor_names, "workspace"], 1)}
    calls = [(None, 0, 1.0, 300), (None, 0, 0.5, 300), (None, 7, 0.5, 304), (None, 7, 0.5, 289)]
    there_and_back = [(name, 7, 2.0, 289) for name in addresses] * 4  # the last two times to where it has been
    for moved, stream, alpha, m in [*calls, *there_and_back, (None, 0, 2.0, 297)]:
        if moved is not None:
            addresses[moved] ^= 4096
        seen.clear()
        plan.launch_at(tuple(addresses.values()), {"m": m, "alpha": alpha}, stream)
        assert [each for each, _ in seen] == [stream, stream]
        assert seen[-1][1].pop("alpha") == alpha
        for _, values in seen:
            assert {type(each) for each in values} == {Count, compiler.Pointer}
            for each, value in values.items():
                wanted = as_function((each,))(m)[0] if isinstance(each, Count) else addresses[each.tensor] + each.offset
                assert value == wanted


@pytest.mark.parametrize(
    ("arch", "version", "is_cleared"), [(100, 13010, True), (120, 12090, True), (100, 13020, False), (90, 13000, False)]
)
def test_bit_85_of_a_small_tensors_map_stays_cleared_on_blackwell(arch, version, is_cleared, monkeypatch):
    def set_every_bit(target, *_):
        ctypes.memset(target, 255, 128)
        return 0

    monkeypatch.setattr(driver, "library", lambda: SimpleNamespace(cuTensorMapReplaceAddress=set_every_bit))
    monkeypatch.setattr(driver, "encode_tensor_map", set_every_bit)
    monkeypatch.setattr(driver, "version", lambda: version)
    cells = (ctypes.c_int64 * 4)(256, 0, 64, 128)  # the base, rows, columns and pitch
    base, *sizes = range(ctypes.addressof(cells), ctypes.addressof(cells) + 32, 8)
    layout = {"elem_size": 2, "block_size": [8, 64], "swizzle": 3}
    tensor_map = EncodedMap(memoryview(bytearray(128)), layout, base, sizes, arch)
    for rows, is_small in [(512, True), (513, False), (1, True)]:
        cells[1] = rows
        wanted = (2**1024 - 1 - 2**85 * (is_small and is_cleared)).to_bytes(128, "little")
        tensor_map.encode()
        assert bytes(tensor_map.bytes) == wanted
        assert tensor_map.retarget(512) == bytes(tensor_map.bytes) == wanted
