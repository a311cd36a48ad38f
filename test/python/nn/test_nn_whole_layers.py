"""Whole layers as one plan, on the portable kernels in the emulator, and on every engine of a GPU."""

import contextlib
import pickle

import mlp_oracle as judge
import oracle
import pytest
import torch
from emulator import emulated
from local_gpu import local_gpu
from torch.nn.utils import prune

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.layer import run
from cudnn_srelu.layer.routing import combine, route
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.nn.projection import operands
from cudnn_srelu.planning import pinned


@contextlib.contextmanager
def on(engine, **knobs):
    """Yields the device, and then proves that the GEMMs ran on `engine`, each pair as one plan."""
    if engine == "hopper" and local_gpu().arch != 90:
        pytest.skip("needs SM90")
    place = emulated(80, "triton", **knobs) if engine == "emulator" else pinned(engine, knobs)
    with torch.no_grad(), record() as launches, place, oracle.PoisonedAllocations():
        yield "cpu" if engine == "emulator" else "cuda"
    assert launches
    for (problem, _, up), (_, _, down) in zip(launches[::2], launches[1::2], strict=True):
        assert up.plan is down.plan
        assert {up.engine, down.engine} == {engine.replace("emulator", "triton")}
        assert knobs.items() <= up.knobs.items() and knobs.items() <= down.knobs.items()
        # Experts are expanded only once it is known which have rows, so that takes launches of its own.
        expansions = sum(each.knobs.get("operands") == "expanded" for each in (up, down))
        assert len(up.plan.launches) <= (3 if problem.grouping == "dense" else 5 + expansions)


def repeated(module, *inputs):
    """The result of a second call, which must skip the checks."""
    module(*inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "as_rows", lambda *_: pytest.fail("the call is not warm"))
        return module(*inputs)


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("engine", "format", "dtype", "knobs"),
    [
        ("emulator", "nvfp4", torch.bfloat16, {}),
        ("emulator", "mxfp8", torch.float16, {"operands": "expanded"}),
        gpu("triton", "nvfp4", torch.bfloat16, {}),
        gpu("triton", "mxfp4", torch.float16, {"operands": "expanded"}),
        gpu("hopper", "nvfp4", torch.bfloat16, {"tile_m": 8, "chunk": 256, "splits": 2}),
        gpu("hopper", "mxfp4", torch.float16, {"tile_m": 72, "chunk": 128}),
        gpu("hopper", "nvfp4", torch.bfloat16, {"tile_m": 224, "chunk": 64}),
        gpu("hopper", "mxfp8", torch.bfloat16, {"tile_m": 256, "chunk": 64}),
        gpu("hopper", "mxfp8", torch.bfloat16, {"tile_m": 40, "chunk": 128}),
    ],
    ids=str,
)
def test_an_mlp_is_three_launches(engine, format, dtype, knobs):
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights(hidden=160, intermediate=296), format=format)
    with on(engine, **knobs) as device:
        mlp.to(device)
        for tokens in (19, 24, 17) if device == "cpu" else (1, 19, 24, 300):
            x, prob = judge.sample(tokens, 160, seed=tokens, dtype=dtype), judge.probabilities(tokens)
            y = mlp(x.to(device), prob.to(device))
            judge.assert_close(y, judge.mlp(x.double(), *judge.layers_of(mlp), prob=prob.double(), dtype=dtype))


def hostile_routing(tokens, top_k, experts, dtype=torch.int64):
    """Skewed, with repeats, and with ids that name no expert: some of which look like one in their low bits."""
    ids = (oracle.uniform(tokens, top_k, seed=tokens) ** 3 * (experts + 2)).long() - 1
    ids[tokens // 2] = 1 << 32 if dtype == torch.int64 and tokens > 1 else ids[tokens // 2]
    return ids.to(dtype), judge.probabilities(tokens, top_k)


@pytest.mark.parametrize(
    ("engine", "experts", "top_k", "counts"),
    [
        ("emulator", 5, 3, (1, 11, 16)),
        ("emulator", 1, 1, (5,)),
        ("emulator", 3, 11, (4,)),
        gpu("triton", 5, 3, (1, 21, 900)),
        gpu("hopper", 1, 1, (5,)),
        gpu("hopper", 5, 3, (1, 21, 900)),
        gpu("hopper", 512, 22, (1, 70, 200)),
    ],
    ids=str,
)
def test_experts_are_at_most_five_launches(engine, experts, top_k, counts):
    module = SquaredReluExperts.from_weights(**judge.mlp_weights(experts))
    layers = judge.layers_of(module)
    with on(engine) as device:
        module.to(device)
        for tokens in counts:
            x, (ids, weights) = judge.sample(tokens, judge.HIDDEN, seed=0), hostile_routing(tokens, top_k, experts)
            inputs = x.to(device), ids.to(device), weights.to(device)
            y, again = module(*inputs), repeated(module, *inputs)
            judge.assert_close(y, judge.mixture(x, ids, weights, *layers))
            assert torch.equal(y, again)


@pytest.mark.parametrize(
    ("device", "tokens", "top_k", "experts", "dtype"),
    [
        ("cpu", 7, 3, 5, torch.int64),
        ("cpu", 100, 22, 512, torch.int32),  # several segments
        gpu("cuda", 7, 3, 5, torch.int64),
        gpu("cuda", 340, 6, 128, torch.int64),
        gpu("cuda", 4099, 22, 512, torch.int32),
    ],
    ids=str,
)
def test_routing_is_a_stable_sort_and_combining_undoes_it(device, tokens, top_k, experts, dtype):
    ids, weights = hostile_routing(tokens, top_k, experts, dtype)
    x = (8 * oracle.normal(tokens, 1064, seed=1)).round().bfloat16()
    strided = torch.stack((ids, ids), dim=-1).to(device)[..., 0] if tokens == 7 else ids.to(device)
    with emulated() if device == "cpu" else contextlib.nullcontext(), oracle.PoisonedAllocations():
        routed = route(x.to(device), strided, weights.to(device), experts)
        y = combine(routed.gathered, strided, routed)
    named = [each if 0 <= each < experts else experts for each in ids.flatten().tolist()]
    slots = sorted(range(len(named)), key=named.__getitem__)
    assert routed.slot_rows.flatten()[slots].tolist() == list(range(len(slots)))
    assert routed.row_experts.tolist() == sorted(named)
    assert routed.ends.tolist() == torch.tensor(named).bincount(minlength=experts)[:experts].cumsum(0).tolist()
    assert torch.equal(routed.row_weights.cpu(), weights.flatten()[slots])
    is_routed = torch.tensor(named) < experts
    assert torch.equal(routed.gathered.cpu(), (x.repeat_interleave(top_k, 0) * is_routed[:, None])[slots])
    assert torch.equal(y.cpu(), (x.double() * is_routed.view(tokens, top_k).sum(1, keepdim=True)).bfloat16())


def test_a_warm_layer_still_refuses_a_freed_weight_and_tensors_that_disagree():
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights())
    x, prob = judge.sample(7, judge.HIDDEN, seed=0), judge.probabilities(7)
    with on("emulator"):
        mlp(x, prob)
        (up, up_tensors, *_), (down, down_tensors, *_) = (
            operands(mlp.up_proj, "up", False),
            operands(mlp.down_proj, "down", False),
        )
        tensors, names = [x, prob[:5], *up_tensors, *down_tensors], f"x prob {up} {down}"
        with pytest.raises(ValueError, match=r"prob is of shape \(5,\)"):  # as a compiled model could call it
            torch.ops.cudnn_srelu.layer(tensors, [], names, "y", "nvfp4 nvfp4", x.dtype, "srelu", False, False)
        repeated(mlp, x)
        mlp.down_proj.data.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=r"down\.b has a storage of 0 bytes"):
            mlp(x)


def test_a_warm_call_skips_no_check_that_other_inputs_would_fail():
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights())
    experts = SquaredReluExperts.from_weights(**judge.mlp_weights(judge.EXPERTS))
    x, (ids, weights) = judge.sample(7, judge.HIDDEN, seed=0), judge.routing(7)
    with on("emulator"):
        for module, arguments, message in [
            (mlp, [x[:, 1:]], "its last axis must be"),
            (mlp, [x.to("meta")], "x is on meta"),
            (mlp, [x.tolist()], "x is a list"),
            (experts, [x, ids[:5], weights], r"top_k_index has shape \(5,"),
            (experts, [x, ids, weights[:5]], r"top_k_weights has shape \(5,"),
            (experts, [x, ids.float(), weights], "must be int32 or int64"),
        ]:
            repeated(module, *(x, ids, weights)[: len(arguments)])
            with pytest.raises(ValueError, match=message):
                module(*arguments)
        repeated(mlp, x)
        assert mlp(x.float()).dtype == torch.float32 and mlp(x[0]).shape == x[0].shape


@pytest.mark.parametrize("engine", ["emulator", gpu("hopper")])
def test_a_repeated_call_notices_autocast_addresses_and_settings(engine):
    mlp, memory = SquaredReluMLP.from_weights(**judge.mlp_weights()), judge.sample(8 * judge.HIDDEN, seed=0)
    with on(engine) as device:
        mlp, memory = mlp.to(device), memory.to(device)
        x, moved, misaligned = (memory[start:][: 7 * judge.HIDDEN].view(7, -1) for start in (0, 8, 1))
        for each in (moved, misaligned):
            repeated(mlp, x)
            judge.assert_close(mlp(each), judge.mlp(each.cpu().double(), *judge.layers_of(mlp)))
        with torch.autocast(device, torch.bfloat16):
            assert {mlp(x).dtype for _ in range(3)} == {torch.bfloat16}
        with torch.autocast(device, torch.float16):
            assert mlp(x).dtype == torch.float16
        repeated(mlp, x)
        with torch.autocast(device, torch.float16):
            assert mlp(x).dtype == torch.float16
        repeated(mlp, x)
        with pinned("triton", {"tile_m": 7}), pytest.raises(ValueError, match="tile_m"):
            mlp(x)
        memory.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="x has a storage of 0 bytes"):
            mlp(x)


def test_a_warm_call_follows_every_change_of_its_module():
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights(hidden=96, intermediate=96))
    other = SquaredReluMLP.from_weights(**judge.mlp_weights(hidden=96, intermediate=96), format="mxfp8")
    x, bias = judge.sample(7, 96, seed=0), mlp.up_proj.bias
    changes = [
        {},
        {"up_proj.bias": None},
        {"up_proj.bias": bias, "down_proj.bias": None},
        {"up_proj.bias": torch.nn.Parameter(bias.half())},
        {"down_proj.data": mlp.up_proj.data.detach()},
        {"up_proj": other.up_proj},
    ]
    with on("emulator"):
        for change in changes:
            for path, value in change.items():
                owner, _, name = path.rpartition(".")
                setattr(mlp.get_submodule(owner), name, value)
            judge.assert_close(mlp(x), judge.mlp(x.double(), *judge.layers_of(mlp)))
            assert torch.equal(repeated(mlp, x), mlp(x))
        assert torch.equal(pickle.loads(pickle.dumps(mlp))(x), mlp(x))


def test_a_warm_call_still_gives_a_gradient_that_is_wanted():
    mlp, x = SquaredReluMLP.from_weights(**judge.mlp_weights()), judge.sample(3, judge.HIDDEN, seed=0)
    with emulated():
        mlp.requires_grad_(False)
        assert not repeated(mlp, x).requires_grad
        assert mlp(x.clone().requires_grad_()).requires_grad
        mlp.requires_grad_(True)
        with torch.no_grad():
            repeated(mlp, x)
        assert mlp(x).requires_grad


def test_a_pruned_bias_is_used_as_pruned():
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights())
    prune.l1_unstructured(mlp.down_proj, "bias", 0.5)
    x = judge.sample(3, judge.HIDDEN, seed=0)
    with torch.no_grad():
        judge.assert_close(mlp(x), judge.mlp(x.double(), *judge.layers_of(mlp)))


def test_batches_of_sequences_give_the_bits_of_their_rows():
    mlp = SquaredReluMLP.from_weights(**judge.mlp_weights())
    x, prob = judge.sample(6, judge.HIDDEN, seed=0), judge.probabilities(6)
    with on("emulator"):
        wanted = mlp(x, prob)
        for batch, sequence in ((2, 3), (1, 5), (4, 1)):
            y = mlp(*(each[: batch * sequence].unflatten(0, (batch, sequence)) for each in (x, prob)))
            assert torch.equal(y, wanted[: batch * sequence].unflatten(0, (batch, sequence)))
        crosswise = mlp(*(each.unflatten(0, (2, 3)).transpose(0, 1) for each in (x, prob)))
    assert torch.equal(crosswise.transpose(0, 1).flatten(0, 1), wanted)


def test_a_transposed_batch_is_not_taken_for_the_contiguous_one_before_it():
    mlp, x = SquaredReluMLP.from_weights(**judge.mlp_weights()), judge.sample(2, 2, judge.HIDDEN, seed=0)
    with on("emulator"):
        wanted = mlp(x)
        assert torch.equal(mlp(x.transpose(0, 1)), wanted.transpose(0, 1))
