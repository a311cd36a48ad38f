"""What a call would run, without running it."""

from collections.abc import Callable
from typing import Any

from cudnn_srelu.api.call import Intercepted, intercepting
from cudnn_srelu.planning import Explanation, explain_problem


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The graph, the candidates and the choice for `function(*args, **kwargs)`, whose GEMM is checked but not run.

    `function` is `gemm_srelu`, a wrapper, or the `execute` of an op. Print the result to read it.
    """
    if not callable(function):
        raise ValueError(f"function is a {type(function).__name__}; it must be the function to explain, as gemm_srelu")
    token = intercepting.set(True)
    try:
        function(*args, **kwargs)
    except Intercepted as stopped:
        problem, device = stopped.args
    else:
        raise ValueError(f"{getattr(function, '__name__', function)} ran no GEMM of cudnn_srelu to explain")
    finally:
        intercepting.reset(token)
    return explain_problem(problem, device)
