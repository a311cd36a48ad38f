"""From a problem to a built plan, once."""

import functools
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from cudnn_srelu.engines import Knobs, KnobValue, Plan, load_engine
from cudnn_srelu.errors import RefusedAtLaunch, Unsupported
from cudnn_srelu.jit.switches import print_plan
from cudnn_srelu.locks import ForkSafeLock
from cudnn_srelu.planning.active import Settings, settings
from cudnn_srelu.planning.ranking import Choice, choices, no_engine, shipped_config, under
from cudnn_srelu.problem import ROLES, Device, Problem

CACHE_SIZE = 4096
# A build takes seconds, and an engine that fails this often will not do better further down its list.
BUILD_ATTEMPTS = 3

building = ForkSafeLock()
_warned: set[tuple[str, Device, str]] = set()


@dataclass(frozen=True)
class Selection:
    engine: str
    knobs: Knobs
    plan: Plan
    row_counts: range  # those that the plan serves, and for which the rules choose alike
    choice: Choice | None = None
    stands_in: bool = False  # for a plan that was refused at its launch


def select(problem: Problem, device: Device) -> Selection:
    """The first candidate that builds. The caller has made `device` current. Raises `Unsupported`."""
    in_force = settings()
    for_its_range = _select(_Request(_without_its_count(problem), problem), device, in_force)
    if problem.m in for_its_range.row_counts:
        return for_its_range
    return _select(_Request(problem, problem), device, in_force)


@dataclass(frozen=True)
class _Request:
    """The first problem to ask under a key decides for the later ones."""

    key: Hashable
    problem: Problem = field(compare=False)


def _without_its_count(problem: Problem) -> Hashable:
    """Equal for the problems of one range. What their rows index has one batch, whose stride follows the count."""
    if len(counts := problem.row_counts) == 1:
        return problem
    fields = vars(problem) | {"m": counts}
    for role in problem.roles:
        if ROLES[role].by_row:
            tensor = vars(fields[role])
            unused = {"strides": tensor["strides"][:-1]} if "strides" in tensor else {"batch_stride": 0}
            fields[role] = tuple((tensor | unused).values())
    return tuple(fields.values())


def select_again(problem: Problem, device: Device, refused: Selection, refusal: RefusedAtLaunch) -> Selection:
    """The next candidate, from now on. Raises if the user pinned the one that was refused."""
    assert refused.choice is not None
    refused.choice.give_up(refusal, device)
    _refusals(under(settings(), problem), device)[refused.engine, _hashable(refused.knobs)] = refusal
    _select.cache_clear()
    if (subject := (refused.engine, device, str(refusal))) not in _warned:
        _warned.add(subject)
        warnings.warn(f"the engine {refused.engine} gives way to the next candidate: {refusal}", stacklevel=1)
    return select(problem, device)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _select(request: _Request, device: Device, settings: Settings) -> Selection:
    problem = under(settings, request.problem)
    reasons = {}
    with building:
        for choice in choices(problem, device, settings):
            try:
                knobs, plan = _build_best(choice, problem, device)
            except Unsupported as reason:
                choice.give_up(reason, device)
                reasons[choice.rule.engine] = str(reason)
            else:
                print_plan(problem, device, choice.rule.engine, knobs)
                counts = plan.row_counts
                if not rules_agree(replace(problem, m=counts[0]), replace(problem, m=counts[-1]), device, settings):
                    counts = range(problem.m, problem.m + 1)
                return Selection(choice.rule.engine, knobs, plan, counts, choice, bool(_refusals(problem, device)))
    raise no_engine(device, reasons)


def _build_best(choice: Choice, problem: Problem, device: Device) -> tuple[Knobs, Plan]:
    engine = choice.rule.engine
    failures: list[Unsupported] = []
    for knobs in choice.candidates(problem, device)[:BUILD_ATTEMPTS]:
        if choice.rule.fallback and (refusal := _refusals(problem, device).get((engine, _hashable(knobs)))):
            failures.append(refusal)
            continue
        try:
            return knobs, _build(engine, problem, device, _hashable(knobs))
        except Unsupported as failure:
            failures.append(failure)
            choice.candidates(problem, device)  # raises if the engine has switched itself off, with its own warning
    if choice.rule.fallback and not isinstance(failures[0], RefusedAtLaunch):
        warnings.warn(f"the engine {engine} failed to build, so a slower one may run: {failures[0]}", stacklevel=1)
    raise failures[0]


def rules_agree(first: Problem, last: Problem, device: Device, settings: Settings) -> bool:
    """Whether no rule tells apart any two row counts from the one's to the other's."""
    spans = {"m": (first.m, last.m), "expected_m": (first.typical_m, last.typical_m)}
    for rule in (*settings.config.rules, *shipped_config(device.arch_name).rules):
        for key, (low, high) in spans.items():
            sizes = rule.match.get(key)
            if isinstance(sizes, range) and (low < sizes.start <= high or low < sizes.stop <= high):
                return False
    return True


def _hashable(knobs: Knobs) -> tuple[tuple[str, KnobValue], ...]:
    return tuple(sorted(knobs.items()))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _refusals(problem: Problem, device: Device) -> dict[object, RefusedAtLaunch]:
    """By engine and knobs."""
    return {}


# Apart from the selections, so that a change of config rebuilds only the plans that it changes.
@functools.lru_cache(maxsize=CACHE_SIZE)
def _build(engine: str, problem: Problem, device: Device, knobs: tuple[tuple[str, KnobValue], ...]) -> Plan:
    return load_engine(engine).build(problem, device, dict(knobs))
