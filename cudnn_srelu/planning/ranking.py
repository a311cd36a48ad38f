"""The order in which engines are asked: the forced one, the user's rules, the shipped rules, then the heuristics."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cudnn_srelu.engines import ENGINE_NAMES, Knobs, load_engine
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.planning.active import ENGINE_VARIABLE, Settings
from cudnn_srelu.planning.config.rules import Config, Rule, traits_of
from cudnn_srelu.planning.config.schema import read_config
from cudnn_srelu.problem import Device, Problem
from cudnn_srelu.resources import data_folder

HEURISTICS = "the heuristics"


@dataclass(frozen=True)
class Choice:
    """One engine to ask, and on whose word."""

    rule: Rule
    by_user: bool = False

    def candidates(self, problem: Problem, device: Device) -> list[Knobs]:
        rule = self.rule
        try:
            engine = load_engine(rule.engine)
        except ImportError as error:
            raise Unsupported(f"it cannot be imported: {error}") from error
        if rule.cudnn_version:
            _warn_of_another_cudnn(rule.cudnn_version, rule.origin)
        # Only a user's word unlocks what an engine runs on request alone.
        return engine.candidates(problem, device, rule.knobs if self.by_user else rule.knobs or None)

    def give_up(self, reason: Unsupported, device: Device) -> None:
        """Raise, unless the next choice may be tried."""
        if not self.rule.fallback:
            raise Unsupported(
                f"the engine {self.rule.engine}, demanded by {self.rule.origin}, "
                f"cannot run this problem on {device.arch_name}: {reason}"
            ) from reason


def under(settings: Settings, problem: Problem) -> Problem:
    if settings.config.exact:
        return replace(problem, exact=True)
    return replace(problem, allow_fp8=True) if settings.config.allow_fp8 else problem


def choices(problem: Problem, device: Device, settings: Settings) -> Iterator[Choice]:
    traits = traits_of(problem, device)
    user_rules = (rule for rule in settings.config.rules if rule.matches(traits))
    if forced := settings.forced_engine:
        # The user's rules still supply that engine's knobs.
        yield from (Choice(rule, by_user=True) for rule in user_rules if rule.engine == forced)
        yield Choice(Rule(forced, origin=ENGINE_VARIABLE), by_user=True)
        return
    yield from (Choice(rule, by_user=True) for rule in user_rules)
    shipped = [rule for rule in shipped_config(device.arch_name).rules if rule.matches(traits)]
    yield from map(Choice, shipped)
    asked = {rule.engine for rule in shipped if not rule.knobs}
    yield from (heuristic_choice(name) for name in ranked_engines(device) if name not in asked)


def ranked_engines(device: Device) -> list[str]:
    return [name for name in ENGINE_NAMES if (name == "reference") != device.is_gpu]


def heuristic_choice(engine: str) -> Choice:
    return Choice(Rule(engine, fallback=True, origin=HEURISTICS))


def engines_to_try(named: Sequence[str], device: Device) -> list[Choice]:
    """The engines that the user named, or else those that the heuristics would ask."""
    if named:
        return [Choice(Rule(engine), by_user=True) for engine in named]
    return [heuristic_choice(engine) for engine in ranked_engines(device)]


def no_engine(device: Device, reasons: dict[str, str]) -> Unsupported:
    listed = "; ".join(f"{engine}: {reason}" for engine, reason in reasons.items())
    return Unsupported(f"no engine can run this problem on {device.arch_name} ({listed})")


@functools.cache
def shipped_config(arch_name: str) -> Config:
    path = data_folder("engine_configs") / f"{arch_name}.yaml"
    return read_config(path) if path.exists() else Config()


def _warn_of_another_cudnn(wanted: str, origin: str) -> None:
    from cudnn_srelu.engines.cudnn.native import backend_version

    try:
        found = backend_version()
    except Unsupported as reason:
        found = f"unknown ({reason})"
    if any(ours != theirs for ours, theirs in zip(found.split("."), wanted.split("."), strict=False)):
        warnings.warn(
            f"{origin} was made for cuDNN {wanted}, and this one is {found}; its knobs may name another kernel here",
            stacklevel=1,
        )
