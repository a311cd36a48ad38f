"""The judge is judged: against torch's own formats, simulated tensor cores, and stray writes."""

import oracle
import pytest
import torch
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E8M0], ids=str)
def test_code_tables_agree_with_torch(dtype):
    theirs = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    torch.testing.assert_close(oracle.CODES[dtype], theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, FP16, BF16], ids=str)
def test_rounding_agrees_with_torch(dtype):
    # Twelve significant bits reach the ties of every format.
    values = (torch.arange(-4096, 4096)[:, None] * 2.0 ** torch.arange(-30, 8)).float()
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    assert torch.equal(oracle.rounded(values.double(), dtype), values.to(dtype).double())


def test_fp4_ties_go_to_the_even_code_and_the_top_saturates():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -9.0], dtype=torch.float64)
    assert oracle.rounded(values, E2M1).tolist() == [0, 1, 1, 2, 2, 4, 4, -6]


def truncating_sum(a, b, kept_bits, step, promote_every):
    """Adds `step` products to a running sum at a time, dropping whatever lies `kept_bits` below the largest."""

    def truncated(values, largest):
        last_bit = torch.exp2(largest.clamp(min=oracle.TINY).log2().floor() - kept_bits)
        return (values / last_bit).trunc() * last_bit

    total = 0
    for run in (a[:, :, None] * b[:, None]).split(promote_every, dim=-1):
        running = torch.zeros_like(run[..., :1])
        for products in run.split(step, dim=-1):
            terms = torch.cat((running, products), dim=-1)
            running = truncated(terms, terms.abs().amax(dim=-1, keepdim=True)).sum(dim=-1, keepdim=True)
            running = truncated(running, running.abs())
        total = total + running[..., 0]
    return total


@pytest.mark.parametrize("signs", ["mixed", "positive"])
def test_each_bound_admits_its_own_tensor_core_and_no_narrower_one(signs):
    a, b = (oracle.random_operand("mxfp8", 16, 256, seed=seed).values for seed in range(2))
    if signs == "positive":
        a, b = a.abs(), b.abs()
    oracle.assert_within("C", truncating_sum(a, b, 23, 16, 256), oracle.product(a, b))
    oracle.assert_within("C", truncating_sum(a, b, 13, 32, 128), oracle.product(a, b, fp8_cores=True))
    with pytest.raises(AssertionError):
        oracle.assert_within("C", truncating_sum(a, b, 13, 32, 128), oracle.product(a, b))
    with pytest.raises(AssertionError):
        oracle.assert_within("C", truncating_sum(a, b, 7, 32, 256), oracle.product(a, b, fp8_cores=True))


@pytest.mark.parametrize("offset", [-1, 10, 3 * 64 + 10], ids=["before", "between_rows", "after"])
def test_a_write_outside_an_output_is_found(offset):
    output = oracle.poisoned_matrix(4, 10, 1, FP32, "cpu", view="padded").zero_()
    oracle.assert_guards_intact("D", output)
    output.as_strided((1,), (1,), output.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match="4 bytes outside it"):
        oracle.assert_guards_intact("D", output)


def test_a_write_past_the_callees_own_allocation_is_found():
    with pytest.raises(AssertionError, match="past the end"), oracle.PoisonedAllocations():
        workspace = torch.empty(8)
        assert workspace.isnan().all()
        workspace.as_strided((9,), (1,)).zero_()
