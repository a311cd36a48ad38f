"""From an unquantized checkpoint to a folder in ModelOpt's layout, a tensor at a time: `cudnn-srelu quantize`."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.checkpoints.checkpoint import Checkpoint
from cudnn_srelu.checkpoints.conversion import survey
from cudnn_srelu.checkpoints.declaration import SIDECAR
from cudnn_srelu.checkpoints.export import without_weights
from cudnn_srelu.checkpoints.export_folder import FolderWriter
from cudnn_srelu.checkpoints.export_layout import algorithm_of, fused_with
from cudnn_srelu.checkpoints.names import Names
from cudnn_srelu.checkpoints.origins import Recipe, UnquantizedWeights
from cudnn_srelu.checkpoints.tensor_files import TensorFiles, ancestors, join, read_json
from cudnn_srelu.files import replacing_model, user_path
from cudnn_srelu.formats import block_format
from cudnn_srelu.nn.checks import check_floats, check_shape
from cudnn_srelu.nn.weights import Weights

_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.nemo")
_NOT_COPIED = (*_OTHER_WEIGHTS, "*.safetensors", "*.index.json", "config.json", ".*")
_CHAT_TEMPLATES = "additional_chat_templates"
_ROUTERS = ("gate", "router", "shared_expert_gate")  # which servers never quantize
_ROWS_COMPARED = 256


class _Layer(NamedTuple):
    name: str  # in the new folder
    module: str  # the model's name for it
    key: str  # of the tensor that holds its weight
    shape: tuple[int, ...]  # of that tensor
    expert: int | None = None  # if that tensor is a stack


def quantize_checkpoint(
    model: str, folder: Path, format: str, keep: Sequence[str], device: torch.device, over: Callable[..., Iterator[Any]]
) -> dict[str, Any]:
    """Returns a report. `model` is a folder or a hub id, and `over(items, describe)` yields each item of work."""
    source = _local_folder(model)
    if folder.exists() and folder.samefile(source):
        raise ValueError(f"{folder} is the model's own folder; the result needs another")
    config = read_json(source / "config.json")
    if config.get("quantization_config") or (source / SIDECAR).exists():
        raise ValueError(f"{model} is quantized already; it must hold bfloat16, float16 or float32 weights")
    checkpoint, original = Checkpoint.at(source), _model_of(source)
    files = checkpoint.files
    if files.absent:
        raise ValueError(f"{files.absent[0]} is missing")
    layers, kept = _choose(original, checkpoint, format, keep)
    if not layers:
        raise ValueError(f"{model} has no layer left to quantize")

    fused: dict[str, list[_Layer]] = defaultdict(list)
    for layer in layers:
        fused[fused_with(layer.name)].append(layer)
    copied = sorted(files.files.keys() - {layer.key for layer in layers})
    size = sum(files.peek(name).nbytes for name in files.files)
    norms: dict[str, tuple[float, float]] = {}
    with replacing_model(folder) as draft:
        writer = FolderWriter(draft)
        for name in original.all_tied_weights_keys:
            writer.exclude(name)
        for item in over([*layers, *copied], lambda item: item.name if isinstance(item, _Layer) else item):
            if isinstance(item, _Layer):
                norms[item.name] = _quantize(item, fused[fused_with(item.name)], files, format, device, writer)
            else:
                writer.add_plain(item, files.read(item))
        _copy_other_files(source, draft)
        writer.finish(config)

    errors = {name: error / (norm or 1.0) for name, (error, norm) in norms.items()}
    error, norm = (math.hypot(*each) for each in zip(*norms.values(), strict=True))
    return {
        "version": 1,
        "folder": str(folder),
        "format": format,
        "bytes_before": size,
        "bytes": writer.total_bytes,
        "error": error / (norm or 1.0),
        "layer_errors": errors,
        "kept": kept,
    }


def _local_folder(model: str) -> Path:
    if (path := user_path(model)).is_dir():
        return path
    if path.exists():
        raise ValueError(f"{model} is a file; it must be a model's folder, or its id on the Hugging Face Hub")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, ignore_patterns=list(_OTHER_WEIGHTS)))
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{model} is no folder, and it cannot be fetched from the Hugging Face Hub: {error}"
        ) from error


def _model_of(source: Path) -> Any:
    """No code that the folder holds is run."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{source} holds a {config.model_type}; it must be a causal language model of transformers")
    return without_weights(transformers.AutoModelForCausalLM.from_config, config)


def _candidates(original: Any, checkpoint: Checkpoint) -> tuple[list[list[_Layer]], dict[str, str]]:
    """The layers of `convert(linears=True)` in groups that a server runs as one, and why it skips other linear ones."""
    origin = UnquantizedWeights(original, checkpoint, Names(original, checkpoint.files), Recipe())
    matches, skipped = survey(original, origin, None, linears=True)
    groups: dict[str, list[_Layer]] = defaultdict(list)
    for name, match in matches.items():
        prefix = origin.prefix(name)
        for part in match.parts:
            stored, module = join(prefix, part.name), join(name, part.name)
            if len(part.shape) == 2:
                groups[fused_with(stored)].append(_Layer(stored, module, f"{stored}.weight", part.shape))
                continue
            for expert in range(part.shape[0]):
                own = f"{prefix}.{expert}.{part.name}"
                if stored in checkpoint.files.files:
                    groups[prefix].append(_Layer(own, module, stored, part.shape, expert))
                else:
                    groups[prefix].append(_Layer(own, module, f"{own}.weight", part.shape[1:]))
    linears = {name: why for name, why in skipped.items() if isinstance(original.get_submodule(name), torch.nn.Linear)}
    return list(groups.values()), linears


def _choose(
    original: Any, checkpoint: Checkpoint, format: str, keep: Sequence[str]
) -> tuple[list[_Layer], dict[str, str]]:
    """The layers to quantize, and by module why others are kept. Only the files' headers are read."""
    known = [*dict(original.named_modules()), *dict(original.named_parameters()), *checkpoint.files.children]
    for pattern in keep:
        if not any(_matches(name, pattern) for name in known):
            raise ValueError(f"the pattern {pattern!r} matches no module, so it would keep nothing")
    (groups, kept), chosen = _candidates(original, checkpoint), []
    for group in groups:
        reasons = {layer: _reason_to_keep(layer, format, keep) for layer in group}
        is_kept = any(reasons.values())
        for layer in group:
            if is_kept:
                kept.setdefault(layer.module, reasons[layer] or "servers run it as one with a layer that is kept")
                continue
            check_floats(layer.key, stored := checkpoint.files.peek(layer.key))
            check_shape(layer.key, stored, layer.shape, ", by config.json")
            chosen.append(layer)
    return chosen, kept


def _matches(name: str, pattern: str) -> bool:
    """Whether it fits some run of the name's dotted parts."""
    return any(fnmatchcase(each, pattern) or fnmatchcase(each, f"*.{pattern}") for each in ancestors(name))


def _reason_to_keep(layer: _Layer, format: str, keep: Sequence[str]) -> str:
    if any(_matches(name, pattern) for name in (layer.name, layer.module) for pattern in keep):
        return "a pattern asked for it"
    if layer.module.rpartition(".")[2] in _ROUTERS:
        return "it routes tokens to experts"
    block = block_format(format).block
    return f"its K, {layer.shape[-1]}, is no multiple of {block}" if layer.shape[-1] % block else ""


def _quantize(
    layer: _Layer, fused: list[_Layer], files: TensorFiles, format: str, device: torch.device, writer: FolderWriter
) -> tuple[float, float]:
    """Returns the norms of the error and of the weight."""

    def read(layer: _Layer) -> torch.Tensor:
        return files.read(layer.key) if layer.expert is None else files.read(layer.key)[layer.expert]

    extremes = torch.tensor([read(each).aminmax() for each in fused], dtype=torch.float32)
    for each, pair in zip(fused, extremes, strict=True):
        if not pair.isfinite().all():
            raise ValueError(f"{each.key} holds NaN or infinity")
    global_scale = float(quantize(extremes, format).global_scale) if format == "nvfp4" else None
    weight = read(layer).to(device)
    weights = Weights(quantize(weight, format, global_scale=global_scale, scales="best"))
    writer.add_quantized([layer.name], weights, algorithm_of(weights))
    values = weights.matrix.dequantize()
    slabs = zip(values.split(_ROWS_COMPARED), weight.split(_ROWS_COMPARED), strict=True)
    by_row = [torch.stack([(got - wanted).norm(dim=1), wanted.float().norm(dim=1)]) for got, wanted in slabs]
    error, norm = torch.cat(by_row, dim=1).double().norm(dim=1).tolist()
    return error, norm


def _copy_other_files(source: Path, target: Path) -> None:
    """The tokenizer, the generation config, the licence and whatever else is not weights."""
    for file in (*source.iterdir(), *source.glob(f"{_CHAT_TEMPLATES}/*")):
        if file.is_file() and not any(fnmatchcase(file.name, pattern) for pattern in _NOT_COPIED):
            copy = target / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
