"""A public entry point, and one call of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cudnn_srelu.dispatch.geometry import Contract, Geometry, Layout, Layouts
from cudnn_srelu.errors import refuse
from cudnn_srelu.problem import Scalars


@dataclass(frozen=True, eq=False)
class Entry:
    """What an entry point demands. Both functions take a call's options.

    `names` gives, for each role, the argument's name that errors use. `rules` checks dtypes and options, and returns
    the Contract; the layouts of the outputs to allocate have no shape yet.
    """

    names: Callable[[Any], Mapping[str, str]]
    required: Sequence[str]  # roles
    rules: Callable[[Layouts, Any], Contract]


class Call(NamedTuple):
    entry: Entry
    tensors: Mapping[str, Any]  # by role, as the user gave them; None if absent
    outputs: Mapping[str, torch.dtype | None]  # to allocate, by role; None if not wanted
    options: Any  # a NamedTuple of all else that decides the Problem
    scalars: Scalars
    stream: Any = None

    def layouts(self) -> dict[str, Layout]:
        """Of the tensors that are present. Their addresses are left out, since a traced tensor has none."""
        names = self.entry.names(self.options)
        for role in self.entry.required:
            if self.tensors.get(role) is None:
                refuse(names[role], None, "a torch tensor")
        return {
            role: Layout(names[role], tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
            for role, tensor in self.tensors.items()
            if tensor is not None
        }

    def lay_out(self, given: Layouts) -> tuple[Geometry, dict[str, Layout]]:
        """The sizes, and the outputs to allocate."""
        names, device = self.entry.names(self.options), given["a"].device
        shapeless = {
            role: Layout(names[role], (), (), dtype, device)
            for role, dtype in self.outputs.items()
            if dtype is not None
        }
        geometry = Geometry(self.entry.rules({**given, **shapeless}, self.options), given)
        return geometry, {role: geometry.output(role, layout, geometry.sizes) for role, layout in shapeless.items()}
