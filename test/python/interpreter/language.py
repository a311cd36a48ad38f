"""Triton's interpreter, switched on for one launch at a time, and corrected where it computes unlike a GPU."""

import ast
import contextlib
import functools
import inspect
import textwrap
import warnings

import numpy as np
import oracle
import pytest
import torch
import triton.language as tl
from triton.language import core  # noqa: F401  (the interpreter patches the modules that it finds among our globals)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from interpreter import ptx

_builder, _semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
_NARROW_FLOATS = {"bf16": oracle.BF16, "fp8e4nv": oracle.E4M3, "fp8e5": oracle.E5M2}


@contextlib.contextmanager
def interpreting(arch, ran):
    """Inside the block a `@triton.jit` function can be called, and adds its name to `ran`."""

    def call(function, *args, **kwargs):
        ran.add(function.__name__)
        return _as_python(function.fn)(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.callback(interpreter._patch_lang(scalar).restore)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, of NaN and overflow
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(JITFunction, "__call__", call)
        patch.setattr(_builder, "options", interpreter.InterpreterOptions(arch=f"sm{arch}", sanitize_overflow=False))
        patch.setattr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        patch.setattr(tl, "inline_asm_elementwise", _inline_asm)
        patch.setattr(tl, "dot_scaled", _dot_scaled)
        patch.setattr(interpreter.ReduceOps, "generic_reduce", _reduce)
        for name, method in _CORRECTIONS.items():
            patch.setattr(interpreter.InterpreterBuilder, name, method)
        yield


def run_grid(kernel, programs, arguments):
    """Last program first, so that one which strays into its successor's part is not covered up."""
    _builder.set_grid_dim(programs, 1, 1)
    for program in reversed(range(programs)):
        _builder.set_grid_idx(program, 0, 0)
        kernel(*arguments)


def scalar(value, type_name):
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def descriptor(base, rows, columns, pitch, box):
    return tl.make_tensor_descriptor(base, [rows, columns], [pitch, tl.constexpr(1)], list(map(tl.constexpr, box)))


def unwrapped(value):
    return value.value if isinstance(value, tl.constexpr) else value


@functools.cache
def _as_python(function):
    """With globals of its own, since the interpreter's rewriting would leave its names in the kernel's module."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    tree.body[0].decorator_list = []
    tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(tree))
    names = {name: _global(value) for name, value in function.__globals__.items()}
    names["interpreter_semantic"] = _semantic
    exec(compile(tree, function.__code__.co_filename, "exec"), names)
    return names[function.__name__]


def _global(value):
    if not (inspect.isfunction(value) and tl.core.is_builtin(value)):
        return unwrapped(value)

    def builtin(*args):
        wrapped = [tl.constexpr(each) if isinstance(each, int) else each for each in args]
        return unwrapped(value(*wrapped, _semantic=_semantic))

    return builtin


def _tensor(data, dtype, shape):
    handle = interpreter.TensorHandle(np.ascontiguousarray(data).view(interpreter._get_np_dtype(dtype)), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)


def _values(handle):
    """The interpreter keeps bf16 and FP8 as their bits."""
    dtype = _NARROW_FLOATS.get(handle.dtype.scalar.name)
    return handle.data if dtype is None else ptx.from_bits(handle.data, dtype)


def _cast(builder, source, target, rounding=None):
    """Triton's own truncates to bf16, and knows neither ties nor saturation in FP8."""
    values, dtype = _values(source), _NARROW_FLOATS.get(target.scalar.name)
    data = values.astype(interpreter._get_np_dtype(target)) if dtype is None else ptx.to_bits(values, dtype)
    return interpreter.TensorHandle(data, target.scalar)


_CORRECTIONS = {
    "cast_impl": _cast,
    "create_fp_to_fp": _cast,
    "create_dot": lambda _, a, b, sums, *__: interpreter.TensorHandle(
        np.matmul(_values(a), _values(b), dtype=np.float32) + sums.data, tl.float32
    ),
    # Triton's own makes the result of comparing two scalars an integer, which 3.9 then refuses as a mask.
    "create_splat": lambda _, type, value: interpreter.TensorHandle(
        np.full(type.shape, value.data.flat[0], value.data.dtype), value.dtype.scalar
    ),
    # These two skip NaN.
    "create_maxnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmax),
    "create_minnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmin),
}


def _reduce(reduction, tensors):
    """By halves. Triton's own takes one element at a time."""
    (tensor,), axis = tensors, reduction.axis
    data = tensor.handle.data
    while data.shape[axis] > 1:
        halves = [_tensor(half, tensor.dtype, half.shape) for half in np.split(data, 2, axis)]
        data = reduction.combine_fn(*halves).handle.data
    return [reduction.to_tensor(data if reduction.keep_dims else data.squeeze(axis), tensor.dtype)]


def _inline_asm(asm, constraints, args, dtype, is_pure, pack):
    assert pack == 1
    tensors = [_semantic.to_tensor(each) for each in args]
    shape = np.broadcast_shapes(*(tuple(map(int, each.shape)) for each in tensors))
    inputs = [each.handle.data.view(f"u{each.handle.data.itemsize}") for each in tensors]
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    results = [
        _tensor(np.broadcast_to(bits, shape or (1,)).astype(f"u{each.primitive_bitwidth // 8}"), each, shape)
        for bits, each in zip(ptx.execute(asm, len(dtypes), inputs), dtypes, strict=True)
    ]
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def _dot_scaled(a, a_scales, a_element, b, b_scales, b_element, sums):
    def dequantized(codes, scales, element):
        dtype = {"e2m1": oracle.E2M1, "e4m3": oracle.E4M3, "e5m2": oracle.E5M2}[element]
        values = oracle.read(torch.tensor(codes.copy())[..., None].view(dtype))[0].numpy()
        factors = ptx.from_bits(scales.handle.data, oracle.E8M0 if scales.dtype == tl.uint8 else oracle.E4M3)
        return values * factors.repeat(values.shape[1] // factors.shape[1], axis=1)

    product = dequantized(a.handle.data, a_scales, a_element) @ dequantized(b.handle.data.T, b_scales, b_element).T
    return _tensor((product + sums.handle.data).astype(np.float32), tl.float32, product.shape)
