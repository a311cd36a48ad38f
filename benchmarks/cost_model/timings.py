"""What a sweep measured, and the file that holds it."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from cudnn_srelu.engines.hopper.tactics import Tactic
from cudnn_srelu.problem import Device

VERSION = 1
COMMITTED = Path(__file__).with_name("timings.json")


class Timing(NamedTuple):
    """One case. Each list of numbers has one for uniform routing and, for experts, one for skewed."""

    incumbent: tuple[Tactic, ...]  # for each GEMM, the tactic that the others are compared with
    microseconds: list[float]  # of the whole case on those
    ratios: list[dict[Tactic, list[float]]]  # for each GEMM: the case's time over that, if it alone changes tactic


class Sweep(NamedTuple):
    device: Device
    versions: dict[str, str]
    cases: dict[str, Timing]


def write(sweep: Sweep, path: Path) -> None:
    """Writes JSON with a line for each case. A tactic is its knobs' values, and a ratio is in thousandths."""

    def spell(tactic: Tactic) -> str:
        return " ".join(map(str, tactic))

    def line(timing: Timing) -> str:
        entry = {
            "incumbent": [spell(tactic) for tactic in timing.incumbent],
            "microseconds": [round(each, 2) for each in timing.microseconds],
            "ratios": [
                {spell(tactic): [round(1000 * each) for each in ratios[tactic]] for tactic in sorted(ratios)}
                for ratios in timing.ratios
            ],
        }
        return json.dumps(entry, separators=(",", ":"))

    head = {"version": VERSION, "device": asdict(replace(sweep.device, index=None)), "versions": sweep.versions}
    cases = ",\n".join(f"{json.dumps(name, ensure_ascii=False)}: {line(each)}" for name, each in sweep.cases.items())
    partial = path.with_suffix(".partial")  # A sweep may be killed at any time.
    partial.write_text(f'{json.dumps(head)[:-1]}, "cases": {{\n{cases}\n}}}}\n', encoding="utf-8")
    partial.replace(path)


def read(path: Path = COMMITTED) -> Sweep:
    def tactic(spelt: str) -> Tactic:
        method, *sizes = spelt.split()
        return Tactic(method, *map(int, sizes))

    def timing(entry: dict[str, Any]) -> Timing:
        ratios = [
            {tactic(spelt): [each / 1000 for each in values] for spelt, values in gemm.items()}
            for gemm in entry["ratios"]
        ]
        return Timing(tuple(map(tactic, entry["incumbent"])), entry["microseconds"], ratios)

    document = json.loads(path.read_text(encoding="utf-8"))
    if document.get("version") != VERSION:
        raise ValueError(f"{path} has version {document.get('version')}; this script reads version {VERSION}")
    cases = {name: timing(entry) for name, entry in document["cases"].items()}
    return Sweep(Device(**document["device"]), document["versions"], cases)
