import json
import shlex
from typing import NamedTuple

import torch

from cudnn_srelu.cli import main
from cudnn_srelu.engines import reference
from cudnn_srelu.planning import active, engine_config, selection
from cudnn_srelu.planning.config import schema


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command_line(capture, monkeypatch, folder, gpu=False):
    """Yields a function that runs a command line in this process, in `folder`. Without `gpu`, it finds none."""
    monkeypatch.chdir(folder)
    for name in ("CUDNN_SRELU_ENGINE", "CUDNN_SRELU_ENGINE_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    if not gpu:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # A config of its own keeps this test's plans, which may be tampered with, apart from those of other tests.
    blank = folder.with_name(f"{folder.name}.yaml")
    blank.write_text("version: 1")
    _forget_plans()
    with engine_config(blank):
        yield lambda line: Outcome(main(shlex.split(line)), *capture.readouterr())
    _forget_plans()


def _forget_plans():
    for cache in (selection._build, active._single_pin, schema.config_from):
        cache.cache_clear()


class Tampered:
    """The reference engine's plan, with `tamper(tensors)` after each launch of a GEMM."""

    build = staticmethod(reference.build)
    tensor_names = ()

    def __init__(self, problem, device, tamper):
        self._plan, self._tamper = self.build(problem, device, {}), tamper
        self.workspace_size, self.row_counts = self._plan.workspace_size, self._plan.row_counts

    def launch(self, tensors, *rest):
        self._plan.launch(tensors, *rest)
        if "d" in tensors:
            self._tamper(tensors)


def spoil_one_element(tensors):
    tensors["d"][(0,) * tensors["d"].ndim] += 1
