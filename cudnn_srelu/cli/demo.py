"""`cudnn-srelu demo`: quantize, run the fusion, and say how it went."""

import functools
from pathlib import Path
from typing import Any

import torch

from cudnn_srelu import api
from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.measure.accuracy import relative_error
from cudnn_srelu.measure.machine import local_device
from cudnn_srelu.measure.timing import Recording, time_in_turn
from cudnn_srelu.problem import describe_device

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NAMES_LISTED = 8


def demo(format: str, source: Path | None) -> dict[str, Any]:
    device = local_device()
    x, weight = (each.to(device) for each in (_load(source) if source else _made_up(device)))
    a, b = quantize(x, format), quantize(weight, format)
    call = functools.partial(api.gemm_srelu, a, b)
    with record() as launches:
        d = call()
    engine = launches[-1][2].engine
    recording = Recording([call], device, capture=engine != "reference")
    return {
        "version": 1,
        "device": describe_device(device).name,
        "engine": engine,
        "format": format,
        "m": len(x),
        "n": len(weight),
        "k": x.shape[1],
        "error": _error(d, a.dequantize(torch.float64), b.dequantize(torch.float64)),
        "error_with_quantization": _error(d, x.double(), weight.double()),
        "microseconds": time_in_turn({engine: recording}, seconds=0.1)[engine],
    }


def _error(d: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> float:
    if not d.isfinite().all():
        raise ValueError(f"relu(x @ weight.T)² is not finite in {d.dtype}; scale x or weight down")
    return relative_error(d, (x @ weight.T).relu().square())


def _made_up(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    m, n, k = (512, 4096, 4096) if device.type == "cuda" else (64, 512, 512)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(m, k, generator=generator), torch.randn(n, k, generator=generator) / k**0.5


def _load(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ValueError(f"{path}: there is no such file")
    try:
        with safe_open(path, "pt") as file:
            names = list(file.keys())
            if missing := [name for name in ("x", "weight") if name not in names]:
                held = ", ".join(names[:_NAMES_LISTED]) + (", ..." if len(names) > _NAMES_LISTED else "")
                raise ValueError(f"{path}: it has no tensor named {' or '.join(missing)}; it holds {held or 'none'}")
            x, weight = file.get_tensor("x"), file.get_tensor("weight")
    except SafetensorError as error:
        raise ValueError(f"{path}: not a readable safetensors file: {error}") from error

    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1] or not x.numel() or not weight.numel():
        raise ValueError(
            f"{path}: x is {tuple(x.shape)} and weight is {tuple(weight.shape)}; "
            "they must be (..., K) and (N, K), and not empty"
        )
    for name, tensor in (("x", x), ("weight", weight)):
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{path}: {name} is {tensor.dtype}; it must be bfloat16, float16, float32 or float64")
        if not tensor.isfinite().all():
            raise ValueError(f"{path}: {name} holds NaN or infinity")
    return x.reshape(-1, x.shape[-1]), weight
