"""What the emulator executed, so that a test can prove which path its kernels took."""

import collections
import itertools

from emulator.sources import functions_in


class Trace:
    """`name in trace` tells whether a kernel of that name ran, or any code of a device function of that name."""

    def __init__(self):
        self.kernels = []  # the name of each launch, in order
        self._executions = collections.Counter()  # by opcode and stack

    def add(self, kernel, executions):
        self.kernels.append(kernel.name)
        for instruction, count in itertools.compress(zip(kernel.instructions, executions, strict=True), executions):
            self._executions[instruction.opcode, instruction.stack] += count

    def count(self, *words, within=None):
        """Returns how often a warp executed an opcode with all these words, such as "atom" and "add", in a function."""
        return sum(
            count
            for (opcode, stack), count in self._executions.items()
            if set(words) <= set(opcode.split(".")) and (within is None or within in functions_in(stack))
        )

    @property
    def names(self):
        return set(self.kernels).union(*(functions_in(stack) for _, stack in self._executions))

    def __contains__(self, name):
        return name in self.names

    def __repr__(self):
        return f"Trace({', '.join(sorted(self.names))})"
