"""The device functions of `problem/activations.py`.

`f(x, prob, *scalars)` returns `prob * f(x)`.
`f_backward(x, grad, prob, *scalars)` returns `grad * prob * f'(x)` and `grad * f(x)`.
NaN passes through all of them.
"""

import triton
import triton.language as tl


@triton.jit
def identity(x: tl.tensor, prob: tl.tensor) -> tl.tensor:
    return x * prob


@triton.jit
def identity_backward(x: tl.tensor, grad: tl.tensor, prob: tl.tensor) -> tl.tuple:
    return grad * prob, grad * x


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def squared_relu(x: tl.tensor, prob: tl.tensor) -> tl.tensor:
    rectified = _relu(x)
    return rectified * prob * rectified


@triton.jit
def squared_relu_backward(x: tl.tensor, grad: tl.tensor, prob: tl.tensor) -> tl.tuple:
    rectified = _relu(x)
    incoming = rectified * grad
    return incoming * (2 * prob), incoming * rectified


@triton.jit
def _soft_clamp(x: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Returns `scale * tanh(z)` and `1 - tanh(z)²` for `z = relu(x) / scale`. `tanh.approx` would give only 11 bits."""
    rectified = _relu(x)
    z = rectified * tl.div_rn(1.0, scale)
    decay, square = tl.exp2(z * -2.8853900817779268), z * z  # exp(-2z)
    # 1 - decay cancels for small z, where the fifth convergent of tanh's continued fraction is exact in fp32.
    is_small = z < 0.75
    above = tl.where(is_small, rectified * ((square * (1 / 945) + 1 / 9) * square + 1), scale * (1 - decay))
    below = tl.where(is_small, (square * (1 / 63) + 4 / 9) * square + 1, 1 + decay)
    return above / below, 4 * decay / ((1 + decay) * (1 + decay))


@triton.jit
def clamped_squared_relu(x: tl.tensor, prob: tl.tensor, scale: tl.tensor) -> tl.tensor:
    clamped, _ = _soft_clamp(x, scale)
    return clamped * prob * clamped


@triton.jit
def clamped_squared_relu_backward(x: tl.tensor, grad: tl.tensor, prob: tl.tensor, scale: tl.tensor) -> tl.tuple:
    clamped, slope = _soft_clamp(x, scale)
    incoming = clamped * grad
    return incoming * slope * (2 * prob), incoming * clamped
