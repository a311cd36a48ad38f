"""Turns the JSON of `cudnn-srelu bench` into Markdown tables, and into a plot of speed-up against tokens.

    cudnn-srelu bench --suite all --jobs 16 -o results.json
    python benchmarks/report.py results.json --plot speedup.png > tables.md

The plot is of the suite `layers`, or of `sweep` if there is no layer. A later file's point replaces an earlier one's.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from cudnn_srelu.cli.reports import Report, describe_limits, grouped, remarks, tabulate
from cudnn_srelu.files import user_path
from cudnn_srelu.measure.bench.layer_shapes import LayerShape
from cudnn_srelu.measure.bench.run import VERSION

Curves = dict[str, dict[int, float]]  # by label, the speed-up at each token count

SWEEP_PEERS = {"cublas": "bf16 cuBLAS", "humming": "Humming"}
# Ours are solid and the peers dashed. Blue multiplies in 16 bits, and orange in FP8.
LAYER_CURVES = {
    "ours": ("cudnn_srelu, {format}", "#0b5cad", "-o"),
    "humming": ("Humming, {format}", "#6fa8dc", "--s"),
    "ours_fp8": ("cudnn_srelu, {format}, allow_fp8", "#d9480f", "-o"),
    "humming_w4a8": ("Humming W4A8, MXFP4", "#f0a35e", "--s"),
}
PANELS_IN_A_ROW = 3


def read(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {path}: {error}") from error
    if not isinstance(report, dict) or report.get("version") not in range(1, VERSION + 1) or "rows" not in report:
        raise SystemExit(f"error: {path}: not version 1 to {VERSION} of the JSON that `cudnn-srelu bench` writes")
    return report


def markdown(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["machine"].items() if name != "gpu")
    lines = [f"{describe_limits(report)} Versions: {versions}.", "In brackets: that time over ours."]
    if not report["complete"]:
        lines.append("The run was cut short.")
    for title, rows in grouped(report["rows"]).items():
        headers, cells = tabulate(rows)
        table = (f"| {' | '.join(line)} |" for line in (headers, ["---"] * len(headers), *cells))
        lines += ["", f"## {title}", "", *table]
    return "\n".join([*lines, "", *(f"- {remark}" for remark in remarks(report))])


def layer_panels(rows: list[dict[str, Any]], routing: str) -> dict[tuple[str, LayerShape], Curves]:
    """For each format and layer, each contender's speed-up over bf16."""
    panels: dict[tuple[str, LayerShape], Curves] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        times = row["microseconds"]
        if row["suite"] == "layers" and row["routing"] in (None, routing) and "bf16" in times:
            for name in LAYER_CURVES.keys() & times.keys():
                panels[row["format"], LayerShape(**row["layer"])][name][row["tokens"]] = times["bf16"] / times[name]
    return panels


def sweep_curves(rows: list[dict[str, Any]]) -> Curves:
    curves: Curves = defaultdict(dict)
    for row in grouped(rows).get("sweep", []):
        workload = row["workload"]
        weights = f"{workload['format'].upper()} {workload['n']} × {workload['k']}"
        for peer in (peer for peer in SWEEP_PEERS if peer in row["speedup"]):
            curves[f"{weights}, over {SWEEP_PEERS[peer]}"][workload["m"]] = row["speedup"][peer]
    return curves


def draw_layers(figure: Any, panels: dict[tuple[str, LayerShape], Curves], routing: str) -> None:
    columns, rows = min(len(panels), PANELS_IN_A_ROW), -(-len(panels) // PANELS_IN_A_ROW)
    figure.set_size_inches(3.7 * PANELS_IN_A_ROW, 3.2 * rows + 0.9)  # The legend needs the whole width.
    formats = dict.fromkeys(format.upper() for format, _ in panels)
    top = 1.08 * max(max(points.values()) for curves in panels.values() for points in curves.values())
    legend = {}
    for index, ((format, layer), curves) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name in (name for name in LAYER_CURVES if name in curves):
            label, color, style = LAYER_CURVES[name]
            weight = {"linewidth": 2.2, "zorder": 4} if name.startswith("ours") else {"linewidth": 1.5, "zorder": 3}
            points = zip(*sorted(curves[name].items()), strict=True)
            (line,) = axes.plot(*points, style, color=color, markersize=3.5, **weight)
            legend[label.format(format=" or ".join(formats))] = line
        title = str(layer) if len(formats) == 1 else f"{format.upper()} {layer}"
        tidy(axes, "Speed-up over bf16" if index % columns == 0 else "")
        axes.set_xlabel(f"Tokens, {routing} routing" if layer.experts else "Tokens")
        axes.set_title(title, fontsize=11)
        axes.set_ylim(0, max(top, 1.1))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False, handlelength=3)


def draw_sweep(figure: Any, curves: Curves) -> None:
    axes = figure.subplots()
    for label, points in curves.items():
        axes.plot(*zip(*sorted(points.items()), strict=True), marker=".", label=label)
    tidy(axes, "The peer's time over ours")
    axes.set(xlabel="M (tokens)", ylim=(0, None))
    axes.legend(frameon=False)


def tidy(axes: Any, y_label: str) -> None:
    axes.axhline(1, color="0.35", linewidth=1)
    axes.set_xscale("log", base=8)
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.locator_params(axis="y", nbins=6, steps=[1, 5, 10])
    axes.set_ylabel(y_label)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def plot(reports: list[Report], path: Path, routing: str = "uniform") -> None:
    from matplotlib.figure import Figure

    rows = [row for report in reports for row in report["rows"]]
    gpus = ", ".join(dict.fromkeys(report["machine"]["gpu"] for report in reports))
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    if panels := layer_panels(rows, routing):
        draw_layers(figure, panels, routing)
        figure.suptitle(f"Whole layers from bf16 input, in a CUDA graph, on {gpus}")
    elif curves := sweep_curves(rows):
        draw_sweep(figure, curves)
        figure.suptitle(f"GEMM + squared ReLU, whole call, on {gpus}")
    else:
        raise SystemExit("error: there is nothing to plot; run `cudnn-srelu bench --suite layers`")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=user_path, help="JSON files")
    parser.add_argument("--plot", type=user_path, metavar="IMAGE", help="where to draw (needs matplotlib)")
    parser.add_argument("--routing", default="uniform", choices=["uniform", "skewed"], help="of the experts drawn")
    arguments = parser.parse_args()
    reports = [read(path) for path in arguments.results]
    print("\n\n".join(map(markdown, reports)))
    if arguments.plot:
        plot(reports, arguments.plot, arguments.routing)


if __name__ == "__main__":
    main()
