"""The time and peak memory of `from_pretrained` on the CPU, for layers of experts the size of Nemotron 3 Nano's.

    python benchmarks/loading.py --layers 10

It writes a temporary folder in ModelOpt's layout, 0.72 GB for each layer, with random codes. Linux only.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import NemotronHConfig, NemotronHForCausalLM

from cudnn_srelu.nn import from_pretrained

HIDDEN, INTERMEDIATE, SHARED, EXPERTS = 2688, 1856, 3712, 128


def nvfp4_layer(name: str, n: int, k: int) -> dict[str, torch.Tensor]:
    return {
        f"{name}.weight": torch.empty(n, k // 16, dtype=torch.int64).random_().view(torch.uint8),
        f"{name}.weight_scale": torch.randint(0x60, 0x78, (n, k // 16), dtype=torch.uint8).view(torch.float8_e4m3fn),
        f"{name}.weight_scale_2": torch.tensor(1e-4),
        f"{name}.input_scale": torch.tensor(1e-2),
    }


def write_folder(folder: Path, layers: int, experts: int) -> None:
    """One shard for each layer, and one for the ordinary tensors."""
    config = NemotronHConfig(
        vocab_size=256,
        hidden_size=HIDDEN,
        layers_block_type=["moe"] * layers,
        n_routed_experts=experts,
        moe_intermediate_size=INTERMEDIATE,
        moe_shared_expert_intermediate_size=SHARED,
        dtype=torch.bfloat16,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in NemotronHForCausalLM(config).state_dict().items()}
    weight_map = {}
    for layer in range(layers + 1):
        state = {name: torch.ones(shape).bfloat16() for name, shape in shapes.items() if "experts" not in name}
        if layer < layers:
            state = {}
            mlps = {f"experts.{each}": INTERMEDIATE for each in range(experts)} | {"shared_experts": SHARED}
            for mlp, width in mlps.items():
                state |= nvfp4_layer(f"backbone.layers.{layer}.mixer.{mlp}.up_proj", width, HIDDEN)
                state |= nvfp4_layer(f"backbone.layers.{layer}.mixer.{mlp}.down_proj", HIDDEN, width)
        file = f"model-{layer + 1:05}-of-{layers + 1:05}.safetensors"
        save_file(state, folder / file)
        weight_map |= dict.fromkeys(state, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(small: Path, folder: Path) -> None:
    from_pretrained(small)  # for the imports
    before, start, cpu_start = resident("VmRSS"), time.perf_counter(), time.process_time()
    model = from_pretrained(folder)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    size, peak = sum(each.nbytes for each in model.state_dict().values()), resident("VmHWM") - before
    print(f"model {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, {seconds:.1f} s, {cpu_seconds:.1f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=1, help=f"of {EXPERTS} experts each")
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as scratch:
        small, folder = Path(scratch, "small"), Path(scratch, "model")
        write_folder(small, 1, 2)
        write_folder(folder, layers, EXPERTS)
        # A process of its own, whose peak owes nothing to the writing.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, small, folder).result()


if __name__ == "__main__":
    main()
