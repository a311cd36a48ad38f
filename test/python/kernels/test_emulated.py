"""The Hopper GEMM and whole layers, executed from their PTX on the CPU and judged by the oracle."""

import contextlib
import itertools
import json
from dataclasses import replace

import mlp_oracle as judge
import oracle
import pytest
import torch
from emulator import emulated
from gemm_calls import Call, Case, PlainCall, PlainCase, label, packed, same_bits
from oracle import BF16, E4M3, FP16
from rounding_support import allowed, layer_intervals, plain, thinned
from stream_k_cases import TWO_TILE_CASES, takes_two_tile_stream_k, widened

import cudnn_srelu
from cudnn_srelu import engine_config
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.nn import BlockScaledLinear, GatedMLP, SquaredReluExperts, SquaredReluMLP

# (M, N, K, L). Every axis ends inside a tile, and K is longer than any ring of stages.
RAGGED = (140, 200, 928, 1)
SHORT_TILE = {"method": "decode", "tile_m": 16, "tile_n": 128, "chunk": 128}


@contextlib.contextmanager
def on_hopper(sm_count=2, order=reversed, **knobs):
    """Yields the trace, and then proves that every GEMM was Hopper's, with these knobs."""
    with record() as launches, emulated(90, "hopper", sm_count=sm_count, order=order, **knobs) as ran:
        yield ran
    assert ran.kernels.count("hopper_gemm") == len(launches) > 0
    assert all(each.engine == "hopper" and knobs.items() <= each.knobs.items() for *_, each in launches)


def checked(case, **options):
    """Returns the call and its trace."""
    with on_hopper(**options) as ran:
        call = (PlainCall if isinstance(case, PlainCase) else Call)(case, "cpu").run().check("hopper")
    return call, ran


class AllocatingIn(torch.overrides.TorchFunctionMode):
    """Gives a call's output the address that the last one's had, as torch's caching allocator does on a GPU."""

    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_output = func is torch.empty_strided and not result.is_meta and result.numel() <= len(self.memory)
        return self.memory.as_strided(result.shape, result.stride()) if is_output else result


def multiplies_only(ran, element):
    return ran.count("wgmma", "mma_async", element) == ran.count("wgmma", "mma_async") > 0


def parts_handed_in(ran):
    return ran.count("atom", "acq_rel", within="reduce_parts")


def parts_begun(ran):
    return ran.count("add", "relaxed", within="announce")


def beginning_with(first):
    """Returns an order in which each of the blocks can be the last."""
    return lambda blocks: [*blocks[first:], *blocks[:first]]


@pytest.mark.parametrize(
    ("case", "tile_m", "tile_n", "chunk"),
    [
        (Case("nvfp4", (13, 200, 1824, 2)), 8, 64, 256),
        (Case("mxfp8", RAGGED, d_dtype=E4M3), 72, 256, 128),
        (Case("mxfp4", RAGGED, backward=True, majors="kkm"), 136, 192, 128),
        # A short tile has 128 rows. These groups have one more, none, just so many, and a tile and a little.
        (Case("nvfp4", (480, 136, 416, 4), offsets=(129, 129, 257, 471), bias_dtype=BF16), 208, 128, 64),
    ],
    ids=label,
)
def test_decode(case, tile_m, tile_n, chunk):
    _, ran = checked(case, method="decode", tile_m=tile_m, tile_n=tile_n, chunk=chunk, splits=1)
    assert multiplies_only(ran, "bf16") and "expand" in ran


def test_decode_gives_every_mxfp4_code_under_every_scale_exactly():
    """A row has one scale over all sixteen codes, and a token picks one of those. Threads have scales around 1."""
    scale_codes = torch.tensor([*range(253), 255]).roll(3)
    weights = oracle.random_operand("mxfp4", len(scale_codes), 64, seed=0)
    weights.codes[:], weights.scale_codes[:] = 0, 127
    weights.codes[0, :, 32:48], weights.scale_codes[0, :, 1] = torch.arange(16), scale_codes
    with on_hopper(method="decode", tile_m=16, tile_n=128, chunk=128, splits=1) as ran:
        x = torch.eye(64, dtype=BF16)[32:48]
        y = cudnn_srelu.gemm_srelu(x, packed("mxfp4", weights, "cpu"), activation=None, out_dtype=torch.float32)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    scales = torch.where(scale_codes == 255, torch.nan, 2.0 ** (scale_codes.double() - 127))
    torch.testing.assert_close(y.double(), torch.cat((sizes, -sizes))[:, None] * scales, rtol=0, atol=0, equal_nan=True)
    assert "decode_mxfp4" in ran


def test_direct():
    case = PlainCase(BF16, "nvfp4", RAGGED, bias=True, return_c=True)
    _, ran = checked(case, method="direct", tile_m=96, tile_n=128, splits=1)
    assert multiplies_only(ran, "bf16") and ran.kernels == ["hopper_gemm"]


def test_fp8():
    case = PlainCase(E4M3, E4M3, RAGGED, fp8_scales=("row", "row"))
    _, ran = checked(case, method="fp8", tile_m=32, tile_n=128, splits=1)
    assert multiplies_only(ran, "e4m3")


@pytest.mark.parametrize("method", ["fold", "fold_in_registers"])
def test_folding_adds_the_outliers_afterwards(method):
    """A row of each operand has a block too small to fold, and nothing else where the other's row is not zero."""
    m, n, k, _ = RAGGED
    a, b = (oracle.random_operand("mxfp4", rows, k, seed=rows) for rows in (m, n))
    for wide, other, row in ((a, b, 3), (b, a, 130)):
        wide.scale_codes[0, row, 5] -= 40
        other.codes[0, row + 1, :160] = other.codes[0, row + 1, 192:] = 0
    with on_hopper(method=method, tile_n=128, splits=1) as ran:
        Call(Case("mxfp4", RAGGED), "cpu", a, b).run().check("hopper")
    assert ran.count("wgmma", "e5m2") and ran.count("wgmma", "bf16")
    assert ("fold_scales" in ran) == (method == "fold_in_registers")


@pytest.mark.parametrize(("format", "tile_m"), [("nvfp4", 80), ("mxfp4", 40), ("mxfp8", 24)])
def test_round(format, tile_m):
    """Sums of thinned rows show every bit of both operands."""
    m, _, k, _ = RAGGED
    with on_hopper(method="round", tile_m=tile_m, tile_n=128, chunk=128, splits=1) as ran:
        for a in (plain(thinned(oracle.normal(1, m, k, seed=11), 8), BF16, "cpu"), None):
            allowed(PlainCall(PlainCase(BF16, format, RAGGED), "cpu", a)).run().check("hopper")
    assert multiplies_only(ran, "e4m3")
    assert ("find_largest_scales" in ran) == (format == "mxfp8")


@pytest.mark.parametrize("splits", [2, 3, 6])
def test_split_k_gives_the_same_bits_whichever_block_ends_last(splits):
    case, tiles, consumers = Case("nvfp4", (13, 200, 1504, 1)), 2, 2
    results = []
    for order in (sorted, reversed):
        call, ran = checked(case, sm_count=12, order=order, splits=splits, **SHORT_TILE)
        assert parts_begun(ran) == tiles * consumers * splits
        results.append(call.outputs["c_tensor"])
    assert same_bits(*results)


@pytest.mark.parametrize(("splits", "stores"), [(2, 6), (4, 11)])
def test_the_lots_of_a_tile_give_the_same_bits_whichever_block_finishes_them(splits, stores):
    """Two consumers have two lots each. Only the block that runs last finds the others announced, and keeps its own."""
    case, results = PlainCase(BF16, "nvfp4", (101, 120, 1504, 1), bias=True), []
    for first in range(splits):
        options = {"sm_count": splits, "order": beginning_with(first), "splits": splits, **SHORT_TILE, "tile_m": 128}
        call, ran = checked(case, **options)
        assert (parts_begun(ran), parts_handed_in(ran)) == (2 * splits, stores)
        results.append(call.d)
    assert all(same_bits(results[0], each) for each in results[1:])


def test_two_tile_stream_k_gives_the_same_bits_whether_or_not_a_head_has_arrived():
    """Three blocks share five tiles, of which two are cut, and each of two consumers has a part of those."""
    case, options = Case("nvfp4", (13, 600, 2080, 1)), {"sm_count": 3, "splits": 2, **SHORT_TILE}
    in_time, ran = checked(case, order=sorted, **options)
    assert (parts_begun(ran), parts_handed_in(ran)) == (8, 4)
    too_late, ran = checked(case, order=reversed, **options)
    assert (parts_begun(ran), parts_handed_in(ran)) == (8, 8)
    assert same_bits(in_time.outputs["c_tensor"], too_late.outputs["c_tensor"])


@pytest.mark.soak
def test_stream_k_covers_any_number_of_tiles_and_is_two_tile_where_predicted():
    grouped, tactic = TWO_TILE_CASES[-1]
    taken = set()
    for sm_count in (2, 4, 5, 6, 7, 8, 9, 13):
        case = replace(grouped, size=(70, 360, *grouped.size[2:]))  # nine tiles
        _, ran = checked(case, sm_count=sm_count, order=sorted, **tactic._asdict())
        # After a whole wave, the only other way is to halve the tiles that are left, if there are blocks enough.
        waves, left_over = divmod(9, sm_count)
        parts_of_halves = 2 * 2 * left_over if 2 * left_over <= sm_count else 0
        taken.add(is_two_tile := waves > 0 and parts_begun(ran) != parts_of_halves)
        assert is_two_tile == takes_two_tile_stream_k(case, tactic, sm_count), f"on {sm_count} SMs"
    assert taken == {False, True}


@pytest.mark.parametrize("sm_count", [114, 132])
@pytest.mark.parametrize(("case", "tactic"), TWO_TILE_CASES, ids=label)
def test_the_cases_for_a_gpu_take_two_tile_stream_k_on_an_h100(case, tactic, sm_count):
    assert takes_two_tile_stream_k(widened(case, tactic, sm_count), tactic, sm_count)


def is_in_pairs(ran):
    return ran.count("multicast::cluster") > 0 and "relay_tokens" in ran


def test_pairs_of_blocks_share_their_tokens_and_cut_the_same_tiles():
    """Two pairs share five wide tiles, and the last has few rows. The fifth SM has no partner."""
    case, results = PlainCase(BF16, "nvfp4", (1030, 200, 544, 1), bias=True), []
    for order in (sorted, reversed):
        call, ran = checked(case, sm_count=5, order=order, method="decode", tile_m=256, tile_n=128, splits=2)
        assert is_in_pairs(ran) and parts_begun(ran) == 2 * 2 * 2
        results.append(call.d)
    assert same_bits(*results)


@pytest.mark.soak
def test_a_block_with_no_columns_still_loads_its_half_of_the_tokens(monkeypatch):
    monkeypatch.setattr("cudnn_srelu.engines.hopper.tactics._MANY_COLUMN_TILES", 0)
    case = Case("mxfp4", (1024, 136, 160, 1), backward=True)
    _, ran = checked(case, method="decode", tile_m=144, tile_n=192, splits=1)
    assert is_in_pairs(ran)


def test_blocks_claim_every_tile_of_the_groups_once():
    """It runs twice, since the counter must start afresh. Each block is dealt three tiles, and ends on a vain claim."""
    for masked_m, row_tiles in (((70, 0, 33, 1), 9), ((2, 70, 70, 0), 11)):
        _, ran = checked(Case("nvfp4", (70, 200, 416, 4), masked_m=masked_m), splits=1, **SHORT_TILE)
        assert ran.count("atom", within="claim_tile") == 2 * row_tiles - 2 * 3 + 2


# Hidden rows are padded to whole chunks: with one piece of 64 columns to spare, three, and none.
@pytest.mark.parametrize(("intermediate", "chunk"), [(168, 128), (296, 256), (232, 256)])
def test_an_mlp(intermediate, chunk):
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights(hidden=160, intermediate=intermediate))
    with torch.no_grad(), on_hopper(**SHORT_TILE | {"chunk": chunk}, splits=1) as ran, oracle.PoisonedAllocations():
        for tokens in (19, 24, 17):
            x, prob = judge.sample(tokens, 160, seed=tokens), judge.probabilities(tokens)
            judge.assert_close(mlp(x, prob), judge.mlp(x.double(), *judge.layers_of(mlp), prob=prob.double()))
    assert ran.kernels == ["run_jobs", "hopper_gemm", "hopper_gemm"] * 3


def test_a_gated_mlp():
    """A piece gives 32 hidden values, which is half of a thread's share of a chunk. No piece gives the last 32."""
    mlp = GatedMLP.from_weights(**judge.gated_weights(format="nvfp4", hidden=160, intermediate=200))
    x, prob = judge.sample(19, 160, seed=0), judge.probabilities(19)
    with torch.no_grad(), on_hopper(**SHORT_TILE | {"chunk": 256}, splits=1) as ran, oracle.PoisonedAllocations():
        judge.assert_close(mlp(x, prob), judge.mlp(x.double(), *judge.layers_of(mlp), prob=prob.double()))
    assert ran.kernels == ["run_jobs", "hopper_gemm", "hopper_gemm"] and "swiglu" in ran and "clear_tail" in ran


def test_an_mlp_is_rounded_to_fp8_just_while_that_is_allowed():
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights(hidden=160, intermediate=296), allow_fp8=True)
    x = thinned(judge.sample(1, 19, 160, seed=0), 2)
    wanted, is_certain = layer_intervals(mlp, x)
    assert is_certain.double().mean() > 0.9
    with torch.no_grad(), emulated(90, method="round", tile_m=24, tile_n=128, chunk=128, splits=1) as ran:
        for _ in range(3):  # the last is as warm as a call gets
            oracle.assert_stored("y", mlp(x[0])[..., None], wanted, is_certain)
        assert multiplies_only(ran, "e4m3")
        mlp.allow_fp8 = False
        with pytest.raises(Unsupported, match="round"):
            mlp(x[0])


def test_experts():
    """Both GEMMs have tiles left to claim, from one table."""
    experts = SquaredReluExperts.from_weights(**judge.mlp_weights(judge.EXPERTS))
    with torch.no_grad(), on_hopper(**SHORT_TILE, splits=1) as ran, oracle.PoisonedAllocations():
        for tokens in (190, 170):
            x, (ids, weights) = judge.sample(tokens, judge.HIDDEN, seed=0), judge.routing(tokens)
            ids[::5, 1] = -1
            judge.assert_close(experts(x, ids, weights), judge.mixture(x, ids, weights, *judge.layers_of(experts)))
    assert "claim_tile" in ran and len(ran.kernels) <= 2 * 5


def test_fp16_experts_whose_two_gemms_have_tiles_of_different_heights(tmp_path):
    """fp16 rows are gathered as two bf16 terms, and there are more of them than the workspace has to spare."""
    experts = SquaredReluExperts.from_weights(**judge.mlp_weights(judge.EXPERTS, hidden=256, intermediate=96))
    x, (ids, weights) = judge.sample(160, 256, seed=0, dtype=FP16), judge.routing(160)
    rules = [
        {"match": {"n": n}, "engine": "hopper", "knobs": SHORT_TILE | {"tile_m": tile_m, "splits": 1}}
        for n, tile_m in ((96, 8), (256, 16))
    ]
    (config := tmp_path / "pins.yaml").write_text(json.dumps({"version": 1, "rules": rules}))
    with torch.no_grad(), record() as launches, engine_config(config), emulated(90), oracle.PoisonedAllocations():
        judge.assert_close(experts(x, ids, weights), judge.mixture(x, ids, weights, *judge.layers_of(experts)))
    assert [each.selection.knobs["tile_m"] for each in launches] == [8, 16]
    assert launches[0].selection.plan is launches[1].selection.plan


def test_rows_that_tma_reads_in_place_follow_the_count_at_addresses_seen_before():
    """A tensor map holds the row count, and the launcher remembers maps by address."""
    weight = judge.sample(64, 160, seed=1)
    linear, buffers = BlockScaledLinear.from_weights(weight), [judge.sample(104, 160, seed=seed) for seed in (2, 3)]
    memory = torch.empty(104 * 64, dtype=BF16)
    with torch.no_grad(), on_hopper(method="direct", tile_m=112, tile_n=128, splits=1), record() as launches:
        for tokens, buffer in itertools.product((97, 104), [*buffers, buffers[0]]):
            with AllocatingIn(memory.fill_(torch.nan)):
                y = linear(buffer[:tokens])
            assert y.data_ptr() == memory.data_ptr()
            judge.assert_close(y, buffer[:tokens].double() @ judge.stored_values(linear).T)
    assert len({id(each.selection.plan) for each in launches}) == 1


def test_a_linear_layer_on_the_planners_own_choice():
    weight, bias = judge.sample(200, 416, seed=1), judge.sample(200, seed=2)
    linear = BlockScaledLinear.from_weights(weight.half(), bias.half(), format="mxfp4")
    with torch.no_grad(), on_hopper(sm_count=4), oracle.PoisonedAllocations():
        for seed, tokens in enumerate((5, 5, 5, 7)):
            x = judge.sample(1, tokens, 416, seed=seed, dtype=FP16)
            sums = oracle.product(x.double(), judge.stored_values(linear)[None], False)
            wanted, _ = oracle.forward(sums, 1.0, 1.0, bias.half().double(), None)
            oracle.assert_stored("y", linear(x).permute(1, 2, 0), wanted)
