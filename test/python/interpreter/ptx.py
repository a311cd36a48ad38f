"""Executes the kernels' inline assembly from its text. A register is an array of uint32."""

import functools
import re

import numpy as np
import torch
from oracle import BF16, E4M3, E5M2, FP16


def from_bits(bits, dtype):
    """As fp32."""
    return torch.from_numpy(bits.astype(f"i{dtype.itemsize}")).view(dtype).float().numpy()


def to_bits(values, dtype):
    """Rounded to nearest even. FP8 saturates."""
    values = torch.from_numpy(values.astype(np.float32))
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16).numpy()


def _halves(word):
    return word & 0xFFFF, word >> 16


def _joined(low, high):
    return low.astype(np.uint32) | high.astype(np.uint32) << 16


def _on_pairs(dtype, operation):
    def instruction(*words):
        halves = zip(*map(_halves, words), strict=True)
        return _joined(*(to_bits(operation(*(from_bits(each, dtype) for each in half)), dtype) for half in halves))

    return instruction


def _widening(dtype):
    return lambda two: _joined(*(to_bits(from_bits(two >> by, dtype), FP16) for by in (0, 8)))


def _narrowing(dtype):
    def instruction(pair):
        low, high = (to_bits(from_bits(half, FP16), dtype).astype(np.uint32) for half in _halves(pair))
        return low | high << 8

    return instruction


def _wide(low, high):
    return high.astype(np.uint64) << 32 | low


def _lop3(a, b, c, table):
    rows = (row for row in range(8) if table.item() >> row & 1)
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


def _prmt(low, high, selector):
    source, result = _wide(low, high), 0
    for place in range(4):
        nibble = selector >> 4 * place
        byte = source >> 8 * (nibble & 7) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


INSTRUCTIONS = {
    "mov.b32": lambda word: word,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "shf.r.wrap.b32": lambda low, high, amount: _wide(low, high) >> (amount & 31),
    "max.u16x2": lambda a, b: _joined(*map(np.maximum, _halves(a), _halves(b))),
    "add.f16x2": _on_pairs(FP16, np.add),
    "mul.f16x2": _on_pairs(FP16, np.multiply),
    "fma.rn.bf16x2": _on_pairs(BF16, lambda a, b, c: a * b + c),
    "cvt.rn.f16x2.e4m3x2": _widening(E4M3),
    "cvt.rn.f16x2.e5m2x2": _widening(E5M2),
    "cvt.rn.satfinite.e4m3x2.f16x2": _narrowing(E4M3),
    "cvt.rn.satfinite.e5m2x2.f16x2": _narrowing(E5M2),
}
_WITHOUT_EFFECT = (".reg", "griddepcontrol")


@functools.cache
def _parse(text):
    """Each instruction's name and operands, of which `{low, high}` is a pair of names."""
    body = re.sub(r"//.*", "", text).strip().removeprefix("{").removesuffix("}")
    statements = [each.strip() for each in body.split(";")]
    return [
        (name, [re.findall(r"[$\w]+", operand) for operand in re.findall(r"\{.*?\}|[$\w]+", operands)])
        for name, operands in (
            each.split(None, 1) for each in statements if each and not each.startswith(_WITHOUT_EFFECT)
        )
    ]


def execute(text, output_count, inputs):
    registers = {f"${index}": np.zeros(1, np.uint32) for index in range(output_count)}
    registers |= {f"${index}": bits.astype(np.uint32) for index, bits in enumerate(inputs, output_count)}

    def read(names):
        parts = [np.array([int(name, 0)], np.uint32) if name[0].isdigit() else registers[name] for name in names]
        return _joined(*parts) if len(parts) == 2 else parts[0]

    for name, (target, *sources) in _parse(text):
        result = INSTRUCTIONS[name](*map(read, sources)).astype(np.uint32)
        registers.update(zip(target, _halves(result) if len(target) == 2 else [result], strict=True))
    return [registers[f"${index}"] for index in range(output_count)]
