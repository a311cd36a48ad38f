"""Traces PTX back to the Python that it was compiled from."""

import ast
import functools
import re
from pathlib import Path

import cudnn_srelu

_LOCATION = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")
_CALLER_IN_COMMENT = re.compile(r"@\[ (\S+?):(\d+)")


class Locations:
    """Reads a kernel's `.loc` directives, which must come in their order."""

    def __init__(self, ptx):
        self._files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
        self._files_by_name = {Path(file).name: file for file in self._files.values()}
        self._stacks = {}

    def stack(self, directive):
        """Returns `(file, line)` pairs: the directive's own, and then those of the calls that were inlined."""
        place, caller = _LOCATION.match(directive).groups()
        file, line, _ = place.split()
        # Triton 3.6 lists the callers in a comment. Later ones refer to an earlier directive.
        listed = [(self._files_by_name.get(name, name), int(at)) for name, at in _CALLER_IN_COMMENT.findall(directive)]
        self._stacks[place] = (self._files[file], int(line)), *self._stacks.get(caller, listed)
        return self._stacks[place]


def functions_in(stack):
    """Returns the names of the package's functions that these lines belong to."""
    return {_functions_by_line(file).get(line) for file, line in stack} - {None}


@functools.cache
def _functions_by_line(file):
    """A cached kernel names the files of whichever copy of the package compiled it, so they are sought in this one."""
    _, is_ours, inside = file.rpartition("/cudnn_srelu/")
    if not is_ours:
        return {}
    tree = ast.parse(Path(cudnn_srelu.__file__).parent.joinpath(inside).read_text())
    functions = [each for each in tree.body if isinstance(each, ast.FunctionDef)]
    return {line: each.name for each in functions for line in range(each.lineno, each.end_lineno + 1)}
