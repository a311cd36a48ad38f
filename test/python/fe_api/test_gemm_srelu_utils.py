"""The helper that makes and judges the calls in this folder finds each fault that is planted in their outputs."""

import oracle
import pytest
import torch
from gemm_calls import SMALL, Call, Case, label, on_engines
from oracle import E4M3, FP32


@pytest.mark.parametrize("judged_as", ["triton", "hopper"])
@pytest.mark.parametrize("name", ["c_tensor", "d_tensor"])
@on_engines("reference")
def test_a_planted_wrong_tile_is_found_and_located(engine, device, name, judged_as):
    call = Call(Case("mxfp4", (160, 200, 800, 2)), device).execute().check(judged_as)
    output = call.outputs[name]
    output[128:144, 64:128, 1] = output[112:128, 64:128, 1]
    with pytest.raises(AssertionError, match=rf"(?s){name}: .*batches: 1\n  rows: 128-143\n  columns: 64-127\n"):
        call.check(judged_as)


def _nudge(tensor, steps):
    """Moves the largest element by that many codes."""
    codes = oracle.bits(tensor)
    codes[torch.unravel_index(oracle.decode(tensor).nan_to_num(0.0).argmax(), tensor.shape)] += steps


@pytest.mark.parametrize(
    ("case", "name", "steps"),
    [
        (Case("mxfp4", SMALL), "c_tensor", 1),
        (Case("mxfp4", SMALL, d_dtype=FP32), "d_tensor", 64),
        (Case("mxfp4", SMALL), "amax_tensor", 64),
        (Case("mxfp8", SMALL, d_dtype=E4M3), "d_tensor", 255),
        (Case("mxfp8", SMALL, d_dtype=E4M3), "sfd_tensor", 1),
        (Case("mxfp4", SMALL, backward=True), "dprob_tensor", 1024),
        (Case("mxfp8", (64, 96, 160, 2), d_dtype=E4M3, offsets=(32, 64)), "sfd_col_tensor", 1),
    ],
    ids=label,
)
@on_engines("reference")
def test_one_slightly_wrong_element_is_found(engine, device, case, name, steps):
    call = Call(case, device).run().check(engine)
    _nudge(call.outputs[name], steps)
    with pytest.raises(AssertionError, match="are wrong"):
        call.check(engine)


def test_outputs_that_were_never_written_are_found():
    with pytest.raises(AssertionError, match="3840 of those are NaN"):
        Call(Case(size=SMALL), "cpu").allocate().check("reference")
