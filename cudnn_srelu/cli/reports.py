"""Each command's report as text for people. With `--json` the report is printed as it is."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from cudnn_srelu.cli.output import print_table
from cudnn_srelu.planning.explanation import spell

Report = dict[str, Any]


def print_demo(report: Report) -> None:
    print(
        "D = relu(x @ weight.T)² in {format}, M = {m}, N = {n}, K = {k}, on {device}\n"
        "engine  {engine}\n"
        "error   {error:.1e} of the largest value, against float64 on the same quantized operands (D is bf16)\n"
        "        {error_with_quantization:.1e} against float64 on the unquantized ones\n"
        "time    {microseconds:.1f} µs a call".format(**report)
    )


def print_check(report: Report) -> None:
    results = report["results"]
    print_table(["component", "version"], report["machine"].items())
    engines = list(dict.fromkeys(result["engine"] for result in results))
    rows: dict[str, list[str]] = {}
    for result in results:
        cell = {"ok": f"ok {result.get('error', 0):.0e}", "declined": "declined", "failed": "FAILED"}[result["status"]]
        rows.setdefault(result["name"], [result["name"]]).append(cell)
    print_table(["case", *engines], rows.values())
    declined = Counter((each["engine"], each["reason"]) for each in results if each["status"] == "declined")
    for (engine, reason), count in sorted(declined.items()):
        print(f"{engine} declined {count}: {reason}")
    for result in results:
        if result["status"] == "failed":
            print(f"{result['engine']} FAILED {result['name']}: {result['reason']}")
    counts = Counter(result["status"] for result in results)
    print(f"{counts['ok']} ok, {counts['failed']} failed, {counts['declined']} declined.")
    print("Beside each ok: the largest error of D over its largest value, which includes rounding to D's format.")


def print_tuning(report: Report) -> None:
    for result in report["results"]:
        trials = sorted(result["trials"], key=lambda trial: trial["microseconds"] or float("inf"))
        rows = [
            [trial["engine"], spell(trial["knobs"]), trial["dropped"] or f"{trial['microseconds']:.1f}"]
            for trial in trials
        ]
        print_table(["engine", "knobs", "µs, or why it was dropped"], rows, title=result["name"])
        for engine, remark in result["notes"].items():
            print(f"{engine}: {remark}")
        print(f"Pinned {result['rule']['engine']} {spell(result['rule']['knobs'])} in {report['output']}")


def tabulate(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The headers and cells for one suite's rows."""
    contenders = list(dict.fromkeys(name for row in rows for name in (*row["microseconds"], *row["failed"])))

    def cell(row: dict[str, Any], name: str) -> str:
        if name not in row["microseconds"]:
            return "FAILED" if name in row["failed"] else "-"
        ratio = f" ({row['speedup'][name]:.2f}×)" if name in row["speedup"] else ""
        return f"{row['microseconds'][name]:.1f}{ratio}"

    def share(limit: dict[str, Any] | None) -> str:
        return f"{limit['share']:.0%} of {limit['bound']}" if limit else "-"

    cells = [
        [row["name"], row["engine"] or "-", *(cell(row, name) for name in contenders), share(row["limit"])]
        for row in rows
    ]
    return ["case", "engine", *(f"{name}, µs" for name in contenders), "limit"], cells


def by_suite(rows: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    return {row["suite"]: [each for each in rows if each["suite"] == row["suite"]] for row in rows}


def describe_limits(report: Report) -> str:
    limits = report["limits"]
    fp8 = f", FP8 matmul {limits['fp8_tflops']:.4g} TFLOP/s" if limits["fp8_tflops"] else ""
    where = "CPU" if report["machine"]["gpu"] == "none" else report["machine"]["gpu"]
    return f"{where}: copy {limits['copy_tb_per_s']:.3g} TB/s, bf16 matmul {limits['bf16_tflops']:.4g} TFLOP/s{fp8}."


def print_bench(report: Report) -> None:
    print(f"{describe_limits(report)} In brackets: that time over ours.\n")
    for suite, rows in by_suite(report["rows"]).items():
        print_table(*tabulate(rows), title=suite)
    for remark in remarks(report):
        print(remark)


def remarks(report: Report) -> list[str]:
    rows = report["rows"]
    skips = dict.fromkeys(f"Skipped {name}: {reason}" for row in rows for name, reason in row["skipped"].items())
    return [*skips, *(f"FAILED {row['name']}, {name}: {why}" for row in rows for name, why in row["failed"].items())]
