"""Time a Nemotron-H 8B MLP from bf16 input against the same bf16 MLP under torch.compile, both in CUDA graphs.

python examples/nemotron_mlp.py --output nemotron_mlp.json
"""

import argparse
import copy
import functools
import itertools
import os

import torch
from torch.nn.functional import linear

from cudnn_srelu import quantize
from cudnn_srelu.cli.output import print_table, to_json
from cudnn_srelu.files import user_path
from cudnn_srelu.measure.machine import local_device, versions
from cudnn_srelu.measure.timing import Recording, cold_copies, time_in_turn
from cudnn_srelu.measure.workers import Workers
from cudnn_srelu.nn import SquaredReluMLP

# As a share of the element plus the typical element of its row. A quantized activation that lies on a rounding
# boundary may go either way, by a whole step of FP4; a wrong tile or scale is off by about 1.
TOLERANCE = {False: 2**-6, True: 2**-2}


def plain_mlp(x, up, down):
    return linear(linear(x, up).relu().square(), down)


def gaussian(rows, columns, scale=1.0):
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=local_device()) * scale


def compile_kernels(hidden, intermediate, tokens, format, quantized):
    """Runs in a worker process, to fill the cache of compiled kernels on disk."""
    mlp = SquaredReluMLP(hidden, intermediate, format=format, quantize_activations=quantized, device=local_device())
    mlp(gaussian(tokens, hidden))


def expected_output(x, up, down, format, quantized):
    """In float64, from the values that the kernels are meant to see."""

    def rounded(values):
        return quantize(values, format).dequantize(torch.float64)

    hidden = linear(rounded(x) if quantized else x.double(), rounded(up)).relu().square()
    # MX formats are quantized straight from fp32; NVFP4 waits in bf16 for its global scale.
    hidden = hidden.float() if quantized and format != "nvfp4" else hidden.bfloat16()
    return linear(rounded(hidden) if quantized else hidden.double(), rounded(down))


def checked_error(recording, expected, tolerance):
    """The largest error of the very calls that are timed."""
    recording.result.fill_(torch.nan)
    recording.replay()
    typical = expected.square().mean(dim=1, keepdim=True).sqrt()
    error = ((recording.result - expected).abs() / (expected.abs() + typical)).max().item()
    if not error <= tolerance:
        raise SystemExit(f"wrong result: an element is off by {error:.3g} of its size, and at most {tolerance} may be")
    return error


def record(functions, x):
    return Recording([functools.partial(function, x) for function in functions], x.device)


def measure(x, up, down, peer, variants):
    recordings, errors = {"bf16": peer}, {}
    for format, quantized in variants:
        mlp = SquaredReluMLP.from_weights(up, down, format=format, quantize_activations=quantized)
        copies = cold_copies(sum(buffer.nbytes for buffer in mlp.buffers()), x.device)
        recording = recordings[format, quantized] = record([copy.deepcopy(mlp) for _ in range(copies)], x)
        expected = expected_output(x, up, down, format, quantized)
        errors[format, quantized] = checked_error(recording, expected, TOLERANCE[quantized])
    times = time_in_turn(recordings)
    return [
        {
            "tokens": len(x),
            "format": format,
            "activations": "quantized" if quantized else "16-bit",
            "microseconds": times[format, quantized],
            "bf16_microseconds": times["bf16"],
            "speed_up": times["bf16"] / times[format, quantized],
            "kernel_error": errors[format, quantized],
            "distance_from_bf16": float(
                (recordings[format, quantized].result - peer.result).norm() / peer.result.norm()
            ),
        }
        for format, quantized in variants
    ]


def main(argv=None):
    device = local_device()
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=user_path, help="write the JSON to this file, not after the table")
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--intermediate", type=int, default=21504)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 4096])
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4"], choices=["nvfp4", "mxfp4", "mxfp8"])
    parser.add_argument("--jobs", type=int, default=os.cpu_count() - 1 if on_gpu else 0, help="compiling processes")
    args = parser.parse_args(argv)
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)

    variants = list(itertools.product(args.formats, (False, True)))
    cases = [(tokens, *variant) for tokens in args.tokens for variant in variants] if args.jobs else []
    with Workers(max(min(args.jobs, len(cases)), 1)) as workers, torch.no_grad():
        compiling = [workers.submit(compile_kernels, args.hidden, args.intermediate, *case) for case in cases]
        torch.manual_seed(0)
        up = gaussian(args.intermediate, args.hidden, args.hidden**-0.5)
        down = gaussian(args.hidden, args.intermediate, args.intermediate**-0.5)
        inputs = [gaussian(tokens, args.hidden) for tokens in args.tokens]
        compiled = torch.compile(plain_mlp, dynamic=False, options={"compile_threads": 1}) if on_gpu else plain_mlp
        copies = cold_copies(up.nbytes + down.nbytes, device)
        plain = [functools.partial(compiled, up=up.clone(), down=down.clone()) for _ in range(copies)]
        peers = [record(plain, x) for x in inputs]
        for each in compiling:
            each.result()

    with torch.no_grad():
        rows = [row for x, peer in zip(inputs, peers, strict=True) for row in measure(x, up, down, peer, variants)]
    place = versions()["gpu"] if on_gpu else "the CPU, uncompiled"
    print_table(
        ("tokens", "format", "activations", "µs", "bf16 µs", "speed-up", "kernel error", "distance from bf16"),
        [[f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows],
        f"{args.hidden} → {args.intermediate} → {args.hidden} on {place}",
    )
    result = {"version": 1, "machine": versions(), "hidden": args.hidden, "intermediate": args.intermediate}
    text = to_json(result | {"rows": rows})
    if args.output:
        args.output.write_text(text)
    else:
        print(text, end="")


if __name__ == "__main__":
    main()
