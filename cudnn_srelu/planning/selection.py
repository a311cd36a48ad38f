"""From a problem to a built plan, once."""

import functools
import threading
import warnings
from dataclasses import dataclass

from cudnn_srelu.device import Device
from cudnn_srelu.engines import Knobs, KnobValue, Plan, Unsupported, load_engine
from cudnn_srelu.planning.active import Settings, settings
from cudnn_srelu.planning.ranking import Choice, choices, no_engine, under
from cudnn_srelu.problem import Problem

CACHE_SIZE = 4096
# A build takes seconds, and an engine that fails this often will not do better further down its list.
BUILD_ATTEMPTS = 3

_building = threading.RLock()


@dataclass(frozen=True)
class Selection:
    engine: str
    knobs: Knobs
    plan: Plan


def select(problem: Problem, device: Device) -> Selection:
    """The first candidate that builds. The caller has made `device` current. Raises `Unsupported`."""
    return _select(problem, device, settings())


@functools.lru_cache(maxsize=CACHE_SIZE)
def _select(problem: Problem, device: Device, settings: Settings) -> Selection:
    problem = under(settings, problem)
    reasons = {}
    with _building:
        for choice in choices(problem, device, settings):
            try:
                return _build_best(choice, problem, device)
            except Unsupported as reason:
                choice.give_up(reason, device)
                reasons[choice.rule.engine] = str(reason)
    raise no_engine(device, reasons)


def _build_best(choice: Choice, problem: Problem, device: Device) -> Selection:
    engine = choice.rule.engine
    failures = []
    for knobs in choice.candidates(problem, device)[:BUILD_ATTEMPTS]:
        try:
            return Selection(engine, knobs, _build(engine, problem, device, tuple(sorted(knobs.items()))))
        except Unsupported as failure:
            failures.append(failure)
            choice.candidates(problem, device)  # raises if the engine has switched itself off, with its own warning
    if choice.rule.fallback:
        warnings.warn(f"the engine {engine} failed to build, so a slower one may run: {failures[0]}", stacklevel=1)
    raise failures[0]


# Apart from the selections, so that a change of config rebuilds only the plans that it changes.
@functools.lru_cache(maxsize=CACHE_SIZE)
def _build(engine: str, problem: Problem, device: Device, knobs: tuple[tuple[str, KnobValue], ...]) -> Plan:
    return load_engine(engine).build(problem, device, dict(knobs))
