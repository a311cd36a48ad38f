"""Turns the JSON of `cudnn-srelu bench` into Markdown tables, and its sweep into a plot of speed-up against M.

cudnn-srelu bench --suite all --jobs 16 -o results.json
python benchmarks/report.py results.json --plot speedup.svg > tables.md
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from cudnn_srelu.cli.reports import Report, describe_limits, grouped, remarks, tabulate
from cudnn_srelu.files import user_path

PEERS = {"cublas": ("bf16 cuBLAS", "-"), "humming": ("Humming", "--")}


def read(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {path}: {error}") from error
    if not isinstance(report, dict) or report.get("version") != 1 or "rows" not in report:
        raise SystemExit(f"error: {path}: not version 1 of the JSON that `cudnn-srelu bench` writes")
    return report


def markdown(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["machine"].items() if name != "gpu")
    lines = [f"{describe_limits(report)} Versions: {versions}.", "In brackets: that time over ours."]
    if not report["complete"]:
        lines.append("The run was cut short.")
    for suite, rows in grouped(report["rows"]).items():
        headers, cells = tabulate(rows)
        table = (f"| {' | '.join(line)} |" for line in (headers, ["---"] * len(headers), *cells))
        lines += ["", f"## {suite}", "", *table]
    return "\n".join([*lines, "", *(f"- {remark}" for remark in remarks(report))])


def speedup_curves(reports: list[Report]) -> dict[tuple[str, str], dict[int, float]]:
    """Speed-up by M, for each kind of weights and each peer. A later report's point replaces an earlier one's."""
    curves: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for report in reports:
        for row in grouped(report["rows"]).get("sweep", []):
            workload = row["workload"]
            weights = f"{workload['format'].upper()} {workload['n']} × {workload['k']}"
            for peer in (peer for peer in PEERS if peer in row["speedup"]):
                curves[weights, peer][workload["m"]] = row["speedup"][peer]
    return curves


def plot(reports: list[Report], path: Path) -> None:
    from matplotlib.figure import Figure

    curves = speedup_curves(reports)
    if not curves:
        raise SystemExit("error: there is nothing to plot; run `cudnn-srelu bench --suite sweep`")
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    colors = {weights: f"C{index}" for index, weights in enumerate(dict.fromkeys(weights for weights, _ in curves))}
    for (weights, peer), points in curves.items():
        name, style = PEERS[peer]
        rows, speedups = zip(*sorted(points.items()), strict=True)
        axes.plot(rows, speedups, style, marker=".", color=colors[weights], label=f"{weights}, over {name}")
    axes.axhline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    gpus = ", ".join(dict.fromkeys(report["machine"]["gpu"] for report in reports))
    axes.set(xlabel="M (tokens)", ylabel="The peer's time over ours", ylim=(0, None))
    axes.set_title(f"GEMM + squared ReLU, whole call, on {gpus}")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=user_path, help="JSON files")
    parser.add_argument("--plot", type=user_path, metavar="IMAGE", help="where to draw the sweep (needs matplotlib)")
    arguments = parser.parse_args()
    reports = [read(path) for path in arguments.results]
    print("\n\n".join(map(markdown, reports)))
    if arguments.plot:
        plot(reports, arguments.plot)


if __name__ == "__main__":
    main()
