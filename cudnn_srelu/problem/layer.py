"""A whole MLP or expert layer: two GEMMs, of which the second takes the first one's D as its A."""

from dataclasses import dataclass, replace

from cudnn_srelu.problem.problem import Matrix, Problem


@dataclass(frozen=True)
class Routes:
    """Top-k routing. `ids` and `weights` are `(tokens, top_k)`."""

    experts: int
    top_k: int
    ids: Matrix
    weights: Matrix | None = None


@dataclass(frozen=True)
class Layer:
    """The Problems are for the most tokens: with routing, their M counts each token's every choice."""

    up: Problem
    down: Problem
    token_counts: range
    x: Matrix
    routes: Routes | None = None

    def gemms(self, tokens: int) -> tuple[Problem, Problem]:
        rows = tokens * (self.routes.top_k if self.routes else 1)
        return replace(self.up, m=rows), replace(self.down, m=rows)
