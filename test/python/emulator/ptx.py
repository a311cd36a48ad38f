"""Parses the PTX of a kernel into instructions whose operands are lists of numbered registers."""

import re
from typing import NamedTuple

from emulator.sources import Locations

SPECIAL_REGISTERS = ("%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%nctaid.x")  # as gpu/scheduler.h numbers them
SHARED_START = 1024
PARAMETER_SLOT = 128  # bytes for each parameter: the largest is a tensor map
UNDEFINED = 0xFFFF_FFFF_FFFF_FFFF  # what a register holds before it is written: NaN in every format

_PARAMETER = re.compile(r"\.param\s[^,]*?\.[bufs](\d+)\s[^,]*?(\w+_param_\d+)(?:\[(\d+)\])?")
_TOKEN = re.compile(
    r"""(?P<location>\.loc\s.*)
      | (?P<brace>[{}])
      | (?P<table>[$\w]+):\s*\.branchtargets(?P<targets>[^;]*);
      | (?P<label>[$\w]+):(?!:)
      | \.reg\s+\.\w+(?P<declared>[^;]*);
      | \.pragma[^;]*;
      | (?P<text>(?:@(?P<negated>!)?(?P<guard>\S+)\s+)?(?P<opcode>[a-z][^\s;]*)(?P<operands>[^;]*));
      | (?P<unknown>\S.*)""",
    re.VERBOSE,
)
_COMMENT = re.compile(r"//(?!.*@\[).*")  # but for those that list callers
_OPERAND = re.compile(r"\[.*?\]|\{.*?\}|[^,\s]+", re.DOTALL)
_NAME = re.compile(r"[^][{}|+,\s]+")


class Instruction(NamedTuple):
    opcode: str
    operands: list[list[int]]
    guard: int  # the register of its predicate
    is_negated: bool
    text: str
    stack: tuple[tuple[str, int], ...]  # the file and the line that it was compiled from, and then its callers'


class Program:
    """A kernel's `instructions`, the `initial_values` of its registers, and its `parameter_sizes` in bytes.

    Constants, labels and symbols get registers too, so the machine knows only one kind of operand.
    """

    def __init__(self, ptx):
        header, body = ptx[ptx.index(".entry") : ptx.index("$L__func_end")].split("{", 1)
        parameters = _PARAMETER.findall(header)
        self.parameter_sizes = [int(bits) // 8 * int(count or 1) for bits, _, count in parameters]
        self.initial_values = []
        self._constants = {}
        self._outermost = {name: [self._register()] for name in SPECIAL_REGISTERS}
        symbols = {name: PARAMETER_SLOT * index for index, (_, name, _) in enumerate(parameters)}
        symbols["global_smem"] = SHARED_START
        self._outermost |= {name: [self._constant(value)] for name, value in symbols.items()}
        self._outermost["_"] = [self._register()]
        # A label may be used before it is defined, so the names are looked up only when all have been seen.
        statements = list(self._statements(_COMMENT.sub("", body), Locations(ptx)))
        self.instructions = [self._instruction(*each) for each in statements]

    def _register(self, value=UNDEFINED):
        self.initial_values.append(value % 2**64)
        return len(self.initial_values) - 1

    def _constant(self, value):
        if value not in self._constants:
            self._constants[value] = self._register(value)
        return self._constants[value]

    def _statements(self, body, locations):
        """Yields each instruction's match with its scopes and its stack, and enters all names in their scopes."""
        scopes, stack, count = (self._outermost,), (("", 0),), 0
        for token in _TOKEN.finditer(body):
            if token["opcode"]:
                yield token, scopes, stack
                count += 1
            elif token["location"]:
                stack = locations.stack(token["location"])
            elif token["brace"]:
                scopes = ({}, *scopes) if token["brace"] == "{" else scopes[1:]
            elif token["label"]:
                scopes[0][token["label"]] = count
            elif token["table"]:
                scopes[0][token["table"]] = token["targets"]
            elif token["declared"]:
                for stem, many in re.findall(r"([%$\w]+)(?:<(\d+)>)?", token["declared"]):
                    names = [f"{stem}{index}" for index in range(int(many))] if many else [stem]
                    scopes[0].update(dict.fromkeys(names))
            elif token["unknown"]:
                raise NotImplementedError(f"the emulator cannot parse `{token['unknown']}`")

    def _registers(self, text, scopes):
        return [number for name in _NAME.findall(text) for number in self._look_up(name, scopes)]

    def _look_up(self, name, scopes):
        if name[0] in "-0123456789":
            is_float = name[:2] in ("0f", "0d")
            return [self._constant(int(name[2:], 16) if is_float else int(name.removesuffix("U"), 0))]
        for scope in scopes:
            if name in scope:
                break
        else:
            raise NotImplementedError(f"the emulator does not know `{name}`")
        match scope[name]:
            case None:
                scope[name] = [self._register()]
            case int(position):
                scope[name] = [self._constant(position)]
            case str(labels):
                scope[name] = self._registers(labels, scopes)
        return scope[name]

    def _instruction(self, token, scopes, stack):
        operands = []
        for text in _OPERAND.findall(token["operands"]):
            registers = self._registers(text, scopes)
            lacks_offset = text[0] == "[" and len(registers) == 1
            operands.append([*registers, self._constant(0)] if lacks_offset else registers)
        (guard,) = self._look_up(token["guard"] or "1", scopes)
        return Instruction(token["opcode"], operands, guard, bool(token["negated"]), token["text"], stack)
