"""Rules, and the traits of a problem that they match on."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from cudnn_srelu.engines import Knobs, KnobValue
from cudnn_srelu.problem import Device, Problem

Traits = dict[str, KnobValue]


def traits_of(problem: Problem, device: Device) -> Traits:
    """Returns the value of each key that a rule's `match` may have."""
    return {
        "arch": device.arch_name,
        "format": problem.format_name,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "l": problem.l,
        "operation": "backward" if problem.backward else "forward",
        "grouping": problem.grouping,
        "expected_m": problem.typical_m,
        "a_dtype": problem.a.element.name,
        "d_dtype": problem.d.element.name,
        "activation": problem.activation,
        "allow_fp8": problem.allow_fp8 and not problem.exact,
        "bias": problem.bias is not None,
    }


@dataclass(frozen=True)
class Rule:
    engine: str
    match: Mapping[str, Container[KnobValue]] = field(default_factory=dict)
    knobs: Knobs = field(default_factory=dict)
    fallback: bool = False
    cudnn_version: str | None = None
    tuned: bool = False  # written by `tune`, which may replace it
    origin: str = field(default="", compare=False)  # for messages: "the rule at pins.yaml:3"

    def matches(self, traits: Traits) -> bool:
        return all(traits[key] in allowed for key, allowed in self.match.items())


# Compared by identity, since it is hashed on every call.
@dataclass(frozen=True, eq=False)
class Config:
    rules: tuple[Rule, ...] = ()
    exact: bool = False
    allow_fp8: bool = False
