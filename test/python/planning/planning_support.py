"""Stand-in engines, so that ranking is tested apart from what the real ones accept."""

import textwrap
from dataclasses import replace

from cudnn_srelu.engines import ENGINE_NAMES
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.measure.inputs import problem_of
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.planning import ranking, selection
from cudnn_srelu.planning.config import schema
from cudnn_srelu.problem import KNOWN_GPUS

H100, B200 = KNOWN_GPUS[90], KNOWN_GPUS[100]
SECOND_H100 = replace(H100, index=1)


def problem(m=16, n=256, k=128, l=1, format="nvfp4", **variant):
    return problem_of(Workload(format, m, n, k, l, **variant))


def write(path, text):
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


class FakePlan:
    tensor_names = ()

    def __init__(self, problem):
        self.row_counts = problem.row_counts


class FakeEngine:
    def __init__(self):
        self.KNOBS = {"tile": (64, 128, 256, 512), "method": ("decode", "fold"), "overlap": bool, "KERNEL_CFG": int}
        self.refusal = None
        self.unbuildable = ()
        self.asked, self.built = [], []

    def candidates(self, problem, device, pinned=None):
        self.asked.append(pinned)
        if self.refusal:
            raise Unsupported(self.refusal)
        tiles = [pinned["tile"]] if pinned and "tile" in pinned else self.KNOBS["tile"]
        return [{"tile": tile} for tile in tiles]

    def build(self, problem, device, knobs):
        if knobs["tile"] in self.unbuildable:
            raise Unsupported(f"tile {knobs['tile']} does not compile")
        self.built.append((problem, device, knobs))
        return FakePlan(problem)


def fake_engines(monkeypatch):
    """Yields them by name, with the caches empty before and after."""
    engines = {name: FakeEngine() for name in ENGINE_NAMES}
    engines["mma"].refusal = "there are too many tokens"
    for module in (ranking, schema, selection):
        monkeypatch.setattr(module, "load_engine", engines.__getitem__)
    for name in ("CUDNN_SRELU_ENGINE", "CUDNN_SRELU_ENGINE_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    _clear_caches()
    yield engines
    _clear_caches()


def _clear_caches():
    for cache in (selection._select, selection._build, ranking.first_able, schema.config_from, ranking.shipped_config):
        cache.cache_clear()
