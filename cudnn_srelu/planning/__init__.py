"""Which engine runs a problem, and with which knobs: pins, ranking and the plan cache."""

from cudnn_srelu.planning.active import engine_config, pinned, settings
from cudnn_srelu.planning.explanation import Explanation, explain_problem
from cudnn_srelu.planning.selection import Selection, select, select_again

__all__ = [
    "Explanation",
    "Selection",
    "engine_config",
    "explain_problem",
    "pinned",
    "select",
    "select_again",
    "settings",
]
