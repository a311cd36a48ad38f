"""A plain description of where a problem runs, so that planning for any GPU needs none."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # 90 for SM90; 0 for the CPU
    sm_count: int = 0
    shared_memory: int = 0  # bytes that one block can opt in to
    l2_size: int = 0
    index: int | None = None  # the CUDA ordinal; None for the CPU and for a GPU that is not present
    clock_mhz: int = 0  # the highest
    memory_gb_per_s: int = 0  # on paper

    @property
    def is_gpu(self) -> bool:
        return self.arch > 0

    @property
    def arch_name(self) -> str:
        return f"sm{self.arch}" if self.is_gpu else "cpu"


CPU = Device("CPU", 0)

# One representative of each architecture, for planning without it.
KNOWN_GPUS = {
    device.arch: device
    for device in (
        Device("NVIDIA A100", 80, 108, 166912, 40 << 20),
        Device("NVIDIA A10", 86, 72, 101376, 6 << 20),
        Device("NVIDIA L40S", 89, 142, 101376, 96 << 20),
        Device("NVIDIA H100", 90, 132, 232448, 50 << 20, clock_mhz=1980, memory_gb_per_s=3352),
        Device("NVIDIA B200", 100, 148, 232448, 132644864),
        Device("NVIDIA B300", 103, 148, 232448, 132644864),
        Device("NVIDIA Thor", 110, 20, 232448, 32 << 20),
        Device("NVIDIA RTX PRO 6000", 120, 188, 101376, 128 << 20),
        Device("NVIDIA GB10", 121, 48, 101376, 24 << 20),
    )
}


def describe_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}; they must be on a CUDA device or the CPU")
    return _describe_gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _describe_gpu(index: int) -> Device:
    gpu: Any = torch.cuda.get_device_properties(index)
    arch = 10 * gpu.major + gpu.minor
    sizes = gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.L2_cache_size
    bandwidth = 2 * gpu.memory_clock_rate * gpu.memory_bus_width // 8_000_000  # from kHz and bits, at double data rate
    return Device(gpu.name, arch, *sizes, index, gpu.clock_rate // 1000, bandwidth)
