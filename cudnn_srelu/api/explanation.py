"""What a call would run, without running it."""

from collections.abc import Callable
from typing import Any

from cudnn_srelu.dispatch.observers import dry_run
from cudnn_srelu.planning import Explanation, explain_problem


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The graph, the candidates and the choice for `function(*args, **kwargs)`, whose GEMM is checked but not run.

    `function` is `gemm_srelu`, a wrapper, the `execute` of an op, or anything that calls them: then the first GEMM is
    explained, and all of them return zeros. Print the result to read it.
    """
    if not callable(function):
        raise ValueError(f"function is a {type(function).__name__}; it must be the function to explain, as gemm_srelu")
    with dry_run() as gemms:
        function(*args, **kwargs)
    if not gemms:
        raise ValueError(f"{getattr(function, '__name__', function)} ran no GEMM of cudnn_srelu to explain")
    return explain_problem(*gemms[0])
