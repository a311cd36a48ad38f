"""What the commands stand on: the problem of a workload, and the comparison with float64."""

from dataclasses import replace

import pytest
import torch

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.measure import check
from cudnn_srelu.measure.accuracy import Expected, Mismatch
from cudnn_srelu.measure.inputs import Inputs, problem_of
from cudnn_srelu.measure.workload import Workload

CPU = torch.device("cpu")
SMALL = Workload("nvfp4", 24, 96, 160)
WORKLOADS = [
    *(replace(each, m=min(each.m, 130), n=96, k=160) for each in check.WORKLOADS),
    replace(SMALL, format="fp8", l=3, grouping="contiguous", per_channel=True),
    replace(SMALL, format="fp8", k=33, l=2, grouping="masked"),
    replace(SMALL, l=5, m=3, grouping="contiguous", a_dtype="bf16", d_dtype="mxfp4", routing="random"),
    replace(SMALL, l=2, grouping="contiguous", format="mxfp8", d_dtype="mxfp8"),
    replace(SMALL, format="mxfp8", backward=True, d_dtype="mxfp8", l=2),
    replace(SMALL, format="mxfp4", squared_a=True, transposed=True),
]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_the_explained_problem_is_the_one_that_the_call_makes(workload):
    inputs = Inputs(workload, CPU)
    with record() as launches:
        Expected(inputs).check(inputs.call(inputs.b.clone())())
    assert [problem for problem, _, _ in launches] == [problem_of(workload)]


@pytest.mark.parametrize("routing", ["even", "skewed", "random"])
def test_routing_places_every_row(routing):
    counts = replace(SMALL, m=1000, l=16, grouping="contiguous", routing=routing).row_counts()
    assert len(counts) == 16 and sum(counts) == 1000
    assert (max(counts) > 3 * 1000 / 16) == (routing == "skewed")


@pytest.mark.parametrize("spoil", [lambda value: value * 1.25, lambda value: torch.nan], ids=["larger", "NaN"])
@pytest.mark.parametrize(("output", "name"), [("c", "C"), ("d", "D"), ("amax", "amax"), ("dprob", "dprob")])
def test_one_wrong_element_of_any_output_is_found(output, name, spoil):
    inputs = Inputs(replace(SMALL, backward=output == "dprob"), CPU)
    outputs = inputs.call(inputs.b)()
    tensor = getattr(outputs, output)
    largest = tuple((tensor.abs() == tensor.abs().max()).nonzero()[0])
    tensor[largest] = spoil(tensor[largest])
    with pytest.raises(Mismatch, match=f"^{name} is wrong in 1 of"):
        Expected(inputs).check(outputs)


@pytest.mark.parametrize("d_dtype", ["bf16", "mxfp8", "mxfp4", "nvfp4"])
def test_one_wrong_scale_of_b_is_found(d_dtype):
    inputs = Inputs(replace(SMALL, format="mxfp4", d_dtype=d_dtype), CPU)
    wrong = inputs.b.clone()
    wrong.stored.scales.view(torch.uint8)[3, 1, 0, 2, 0, 0] += 1
    with pytest.raises(Mismatch, match=r"^D is wrong"):
        Expected(inputs).check(inputs.call(wrong)()._replace(c=None, amax=None))


def test_a_replay_that_writes_nothing_is_found():
    inputs = Inputs(SMALL, CPU)
    recording, _ = inputs.record()
    recording.replay = lambda: None
    with pytest.raises(Mismatch, match="it is nan"):
        Expected(inputs).check_replay(recording)
