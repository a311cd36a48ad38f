"""The cache of calls. It is keyed by all that is quick to hash, and a matcher tells the few variants of a key apart.

A key holds a call's entry, its options, its tensors' names and the settings in force.
"""

import functools
from collections.abc import Hashable
from typing import TypeVar

from cudnn_srelu.dispatch.prepared import Prepared
from cudnn_srelu.dispatch.warm import Launcher

CACHE_SIZE = 1 << 14
_MOST_VARIANTS = 16

Variant = TypeVar("Variant")


@functools.lru_cache(maxsize=CACHE_SIZE)
def prepared_calls(key: Hashable, row_counts: range) -> list[Prepared]:
    """Returns the calls that are prepared for a whole range of counts."""
    return []


@functools.lru_cache(maxsize=CACHE_SIZE)
def launchers(*key_and_shape: Hashable) -> list[Launcher]:
    """Returns the launchers that have served a first tensor of this very shape. Making one takes microseconds."""
    return []


def keep(variant: Variant, variants: list[Variant]) -> None:
    variants[:] = [variant, *variants[: _MOST_VARIANTS - 1]]


def clear() -> None:
    prepared_calls.cache_clear()
    launchers.cache_clear()
