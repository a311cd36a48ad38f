"""The entry of every function and class that runs one fused GEMM."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cudnn_srelu.dispatch.entry import Call, Entry, Outputs, Shape, Validated
from cudnn_srelu.dispatch.geometry import Contract, Geometry, Layout, Layouts
from cudnn_srelu.dispatch.overlap import overlap_check
from cudnn_srelu.dispatch.validation import describe, row_axis
from cudnn_srelu.problem import ROLES
from cudnn_srelu.problem.counts import as_function, count_over


class GemmEntry(Entry):
    """Its tensors go by their roles. Both functions take a call's options.

    `names` gives, for each role, the argument's name that errors use. `rules` checks dtypes and options, and returns
    the Contract; the layouts of the outputs to allocate have no shape yet.
    """

    by_row = ("a", "prob")

    def __init__(
        self,
        names: Callable[[Any], Mapping[str, str]],
        required: Sequence[str],
        rules: Callable[[Layouts, Any], Contract],
    ) -> None:
        self.names, self.required, self.rules = names, required, rules

    def label(self, name: str, options: Any) -> str:
        return self.names(options)[name]

    def lay_out(self, call: Call, given: Layouts) -> tuple[Geometry, dict[str, Layout]]:
        """Returns the call's sizes, and the layouts of the outputs to allocate."""
        names, device = self.names(call.options), given["a"].device
        shapeless = {
            role: Layout(names[role], (), (), dtype, device)
            for role, dtype in call.outputs.items()
            if dtype is not None
        }
        geometry = Geometry(self.rules({**given, **shapeless}, call.options), given)
        return geometry, {role: geometry.output(role, layout, geometry.sizes) for role, layout in shapeless.items()}

    def validate(self, call: Call, given: Layouts) -> Validated:
        geometry, outputs = self.lay_out(call, given)
        problem = describe(geometry, {**given, **outputs})
        used = [layout if getattr(problem, role) else None for role, layout in given.items()]
        written = [index for index, role in enumerate(given) if ROLES[role].written and used[index]]
        check_overlap = overlap_check(used, written)
        axes = {role: axis for role, layout in given.items() if (axis := row_axis(geometry, role, layout))}
        # A warm call finds its count on A's first axis, and the overlap check is made for one count.
        is_shared = check_overlap is None and axes["a"] == (0, 1)
        counts = problem.row_counts if is_shared else range(problem.m, problem.m + 1)

        sizes = {**geometry.sizes, "M": count_over(counts)}
        formulas = tuple(geometry.output(role, layout, sizes)[1:3] for role, layout in outputs.items())
        dtypes = {role: layout.dtype for role, layout in outputs.items()}
        allocated = functools.partial(_evaluate_outputs, as_function(formulas), dtypes)
        return Validated(problem, given, counts, axes, allocated, check_overlap)


def _evaluate_outputs(layouts: Callable[[int], Any], dtypes: Mapping[str, Any], a_shape: Shape) -> Outputs:
    return {role: (*layout, dtypes[role]) for role, layout in zip(dtypes, layouts(a_shape[0]), strict=True)}
