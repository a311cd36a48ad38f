"""Running calls on the Hopper method "round", and judging them on operands that the oracle rounds."""

import contextlib
import functools

import oracle
import pytest
import torch
from gemm_calls import Routing
from local_gpu import local_gpu

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.planning import pinned


def hopper():
    if local_gpu().arch != 90:
        pytest.skip("needs SM90")
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def rounding(**knobs):
    """Yields the device, and then proves that every GEMM was rounded."""
    device, knobs = hopper(), {"method": "round", **knobs}
    with pinned("hopper", knobs), record() as launches:
        yield device
    assert launches
    assert all(each.engine == "hopper" and knobs.items() <= each.knobs.items() for *_, each in launches)


def rounded_matrix(matrix):
    """Of a BlockScaledTensor, without its global scale."""
    format = oracle.FORMATS[matrix.format]
    data, scales = matrix.data.view(format.element), matrix.scales.view(format.scale)
    values = oracle.dequantized(data, scales, format.block)
    blocks = oracle.ceil_div(values.shape[-1], format.block)
    return oracle.rounded_weights(values, oracle.read_scales(scales, *values.shape[:2], blocks), format)


def allowed(call):
    """Gives a PlainCall the permission, and makes its `check` expect rounded operands."""
    call.options["allow_fp8"] = True
    call.a_values, call.b_values = oracle.rounded_rows(call.a_values), rounded_matrix(call.b)
    sums = functools.partial(Routing.sums, call.routing)
    call.routing.sums = lambda a, b, _: sums(a, b, "unpromoted")
    return call


def thinned(values, kept):
    """About `kept` elements of each row, in places that move from row to row. So few leave a sum no room to hide in."""
    rows, k = values.shape[-2:]
    step = oracle.ceil_div(k, kept)
    return values * (torch.arange(k) % step == torch.arange(rows)[:, None] % step)


def plain(values, dtype, device):
    """`(L, M, K)` values as the A of a PlainCall."""
    stored = values.to(dtype)
    return oracle.matrix(stored, device).permute(2, 0, 1).squeeze(0), stored.double(), 1.0


def layer_intervals(module, x, prob=1.0, expert=0, row_weights=1.0):
    """What an MLP, or one expert, may give for `(1, M, K)` rows before its last rounding, and for which rows.

    A hidden value near a tie may be rounded either way. A row is left out if even its unit is in doubt.
    """

    def parts(projection):
        weights = projection.weights()
        bias = None if weights.bias is None else oracle.decode(weights.bias).reshape(-1, projection.shape[-2])[expert]
        return rounded_matrix(weights.matrix)[expert, None], weights.matrix.global_scale.flatten()[expert].item(), bias

    (up, *up_rest), (down, *down_rest) = parts(module.up_proj), parts(module.down_proj)
    sums = oracle.product(oracle.rounded_rows(x.double()), up, "unpromoted")
    low, high = oracle.forward(sums, prob, *up_rest)[1].map(lambda end: oracle.rounded(end, x.dtype))
    is_certain = oracle.row_units(low) == oracle.row_units(high)
    low, high = oracle.rounded_rows(low), oracle.rounded_rows(high)
    least, most = oracle.product((low + high) / 2, down, "unpromoted")
    doubt = (high - low).abs() / 2 @ down.abs().mT
    return oracle.forward(oracle.Interval(least - doubt, most + doubt), row_weights, *down_rest, None)[1], is_certain
