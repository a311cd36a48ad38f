"""This machine: the device that commands run on, and the versions that a result depends on."""

import platform
from importlib import metadata

import torch

import cudnn_srelu
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.jit import driver
from cudnn_srelu.problem import describe_device

_ABSENT = "none"


def local_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def versions() -> dict[str, str]:
    device = describe_device(local_device())
    gpu = device.name if device.host_arch else f"{device.name} ({device.arch_name})"
    return {
        "gpu": gpu if device.is_gpu else _ABSENT,
        "driver": _driver_version() if device.is_gpu else _ABSENT,
        "cuda": torch.version.cuda or _ABSENT,
        "cudnn": _cudnn_version(),
        "cudnn_frontend": package_version("nvidia-cudnn-frontend"),
        "cudnn_srelu": cudnn_srelu.__version__,
        "torch": str(torch.__version__),
        "triton": package_version("triton"),
        "python": platform.python_version(),
    }


def _driver_version() -> str:
    major, minor = divmod(driver.version() // 10, 100)
    return f"CUDA {major}.{minor}"


def package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return _ABSENT


def _cudnn_version() -> str:
    from cudnn_srelu.engines.cudnn.native import backend_version

    try:
        return backend_version()
    except Unsupported:
        return _ABSENT
