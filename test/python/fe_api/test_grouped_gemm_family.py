"""NVIDIA's grouped classes, its grouped backward pass, and what they share: pointer arrays and discrete_col_sfd."""

import ast
import importlib.metadata
import importlib.util
import inspect
from dataclasses import replace
from pathlib import Path

import oracle
import pytest
import torch
from emulator import emulated
from gemm_calls import captured, on_engines, on_own_engines, same_bits
from grouped_calls import GroupedCall, GroupedCase
from oracle import BF16, E4M3, E5M2, FP16, FP32

import cudnn_srelu
from cudnn_srelu import GroupedGemmDsreluSm100
from cudnn_srelu.planning import pinned

FORWARD, BACKWARD = GroupedCase(), GroupedCase(backward=True)
# Several tiles for an expert, an empty one, and rows of none.
CROWDED = GroupedCase(size=(700, 136, 96, 4), offsets=(131, 131, 430, 690), backward=True)
ALIGNED = GroupedCase("mxfp8", (520, 136, 64, 3), d_dtype=E4M3, offsets=(256, 256, 384), by_expert=True)

everywhere = on_engines("reference", "emulated", "triton", "mma", "hopper")


@everywhere
@pytest.mark.parametrize(
    "case",
    [
        replace(BACKWARD, format="mxfp4", clamp=2.3, alpha_dtype=BF16, c_dtype=E4M3, d_dtype=FP32, view="offset"),
        CROWDED,
        replace(ALIGNED, backward=True, pointers=True, majors="knn"),
        replace(FORWARD, pointers=True, bias_dtype=BF16, alpha_dtype=BF16),
    ],
    ids=["clamped", "crowded", "fp8_from_pointers", "forward_from_pointers"],
)
def test_class(engine, device, case):
    GroupedCall(case, device).execute().check(engine)


@on_engines("reference", "emulated")
@pytest.mark.parametrize(
    "case",
    [
        replace(ALIGNED, size=(300, 136, 64, 2), offsets=(128, 300)),
        replace(BACKWARD, format="mxfp8", d_dtype=E5M2, offsets=(0, 32, 32, 45), dbias=False, c_dtype=FP16),
        replace(BACKWARD, offsets=(-5, 20, 7, 2**31 - 1), pointers=True),
        replace(ALIGNED, size=(200, 40, 32, 4), offsets=(130, 20, 131, 999), backward=True),
        replace(BACKWARD, offsets=(0, 0, 0, 0)),
    ],
    ids=["forward_by_expert", "fp8", "bad_offsets", "bad_offsets_by_expert", "no_expert_has_rows"],
)
def test_wrapper(engine, device, case):
    GroupedCall(case, device).wrap().check(engine)


@pytest.mark.parametrize("direction", ["srelu", "dsrelu"])
def test_names_order_and_defaults_are_those_of_the_installed_frontend(direction):
    """Read from its source, which cannot be imported without CUTLASS."""
    source = Path(importlib.util.find_spec("cudnn").origin).parent / f"gemm/cutedsl/grouped/{direction}/api.py"
    if not importlib.metadata.version("nvidia-cudnn-frontend").startswith("1.35."):
        pytest.skip("frontend 1.35 is the one that is mirrored")
    public = {getattr(node, "name", "_"): node for node in ast.parse(source.read_bytes()).body}
    wrapper, kind = f"grouped_gemm_{direction}_wrapper_sm100", f"GroupedGemm{direction.capitalize()}Sm100"
    pairs = [(public[wrapper], getattr(cudnn_srelu, wrapper))]
    for method in (node for node in public[kind].body if isinstance(node, ast.FunctionDef)):
        if method.name == "__init__" or not method.name.startswith("_"):
            pairs.append((method, getattr(getattr(cudnn_srelu, kind), method.name)))
    for theirs, ours in pairs:
        parameters = inspect.signature(ours).parameters
        assert list(parameters) == [each.arg for each in theirs.args.args]
        defaults = [each.default for each in parameters.values() if each.default is not each.empty]
        assert defaults == list(map(ast.literal_eval, theirs.args.defaults))


@on_engines("reference")
def test_the_backward_results_are_nvidias(engine, device):
    call, dprob = GroupedCall(BACKWARD, device), oracle.poisoned_matrix(45, 1, 1, FP32, device)
    result = call.wrapper(dprob_tensor=dprob)
    names = "d_row d_col d_srelu dprob dbias amax sfd_row sfd_col sfd_col_d_srelu"
    assert list(result.keys()) == [f"{name}_tensor" for name in names.split()]
    assert result["dprob_tensor"] is dprob
    assert result["d_col_tensor"] is result["d_row_tensor"]
    assert (result["dbias_tensor"].shape, result["dbias_tensor"].dtype) == ((4, 72, 1), BF16)
    call.keep(result).check(engine)
    assert call.wrapper(generate_dbias=False)["dbias_tensor"] is None
    assert "saved_c" in str(cudnn_srelu.explain(call.wrapper))


@on_engines("reference")
@pytest.mark.parametrize("clamp", [None, 2.5])
def test_it_is_the_gradient_of_the_forward_equations(engine, device, clamp):
    call = GroupedCall(replace(BACKWARD, offsets=(0, 18, 18, 45), c_dtype=FP32, d_dtype=FP32, clamp=clamp), device)
    call.wrap()
    c, prob = (oracle.read(call.inputs[f"{name}_tensor"])[0].requires_grad_() for name in ("c", "prob"))
    bias, experts = torch.zeros(4, 72, dtype=torch.float64, requires_grad=True), call.routing.experts
    rectified = (c + bias[experts]).relu()
    d = prob * (rectified if clamp is None else clamp * torch.tanh(rectified / clamp)) ** 2
    grad = torch.einsum("mk,mnk->mn", call.a.values[0], call.b.values[experts])
    d.backward(call.inputs["alpha_tensor"][experts, None] * grad)
    for name, wanted in {"d_row": c.grad, "dprob": prob.grad, "d_srelu": d.detach()}.items():
        torch.testing.assert_close(call.values(name)[0], wanted, rtol=0, atol=1e-5 * wanted.abs().max())
    torch.testing.assert_close(call.values("dbias")[0].to(BF16), bias.grad.to(BF16))


@on_engines("reference", "emulated")
def test_the_recomputed_activation_has_the_forward_bits_and_a_saturated_gradient_is_zero(engine, device):
    case = replace(FORWARD, offsets=(0, 18, 18, 45), c_dtype=FP32, clamp=0.5)
    forward, backward = GroupedCall(case, device).wrapper(), GroupedCall(replace(case, backward=True), device)
    assert same_bits(backward.wrapper(c_tensor=forward["c_tensor"])["d_srelu_tensor"], forward["d_tensor"])
    saturated = backward.wrapper(c_tensor=torch.full_like(forward["c_tensor"], 512))
    assert not saturated["d_row_tensor"].any()
    assert saturated["dprob_tensor"].all()


@on_own_engines
def test_no_tokens(engine, device):
    for case in (BACKWARD, replace(ALIGNED, backward=True, pointers=True)):
        _, n, k, l = case.size
        result = GroupedCall(replace(case, size=(0, n, k, l), offsets=(0,) * l), device).wrap().outputs
        assert result["dprob_tensor"].shape == (0, 1, 1)
        assert torch.equal(result["dbias_tensor"].cpu(), torch.zeros(l, n, 1, dtype=BF16))
    GroupedCall(CROWDED, device).wrap().check(engine)


@on_engines("reference", "emulated")
def test_one_plan_serves_a_range_of_row_counts(engine, device, launches):
    for m in (35, 40, 33):
        case = replace(BACKWARD, size=(m, 72, 96, 2), offsets=(7, 99), pointers=True, seed=m)
        GroupedCall(case, device).wrap().check(engine)
    assert len({id(each.selection.plan) for each in launches}) == 1


def test_on_a_gpu_the_reference_follows_pointers_with_a_kernel():
    """The last expert's offset lies past M, so it is idle, and its pointer null."""
    call = GroupedCall(replace(BACKWARD, offsets=(0, 18, 45, 47), pointers=True), "cpu")
    with emulated() as ran, pinned("reference"):
        call.wrap().check("reference")
    assert "stack" in ran
    assert "portable_gemm" not in ran


def slots_for(m, n, device):
    return {
        "dprob": oracle.poisoned_matrix(*GroupedGemmDsreluSm100.dprob_workspace_shape(m, n), FP32, device),
        "dbias": oracle.poisoned_matrix(*GroupedGemmDsreluSm100.dbias_workspace_shape(m, n), BF16, device),
    }


@on_own_engines
def test_nvidias_deterministic_protocol_gives_the_wrappers_bits(engine, device):
    """The second expert has rows but no slot, and the last has none."""
    case = replace(CROWDED, size=(700, 264, 96, 5), offsets=(131, 140, 512, 690, 690))
    call, slots = GroupedCall(case, device).allocate(), slots_for(700, 264, device)
    assert [each.shape for each in slots.values()] == [(700, 2, 1), (6, 264, 1)]
    op = call.compiled(deterministic=True, **{f"sample_{name}_workspace": each for name, each in slots.items()})
    call.execute(op, **{f"{name}_workspace_tensor": each for name, each in slots.items()})
    assert call.outputs["dprob_tensor"].isnan().all(), "only the reduction may write it"
    wanted, offsets = call.wrapper(), call.inputs["padded_offsets"]
    dprob = op.reduce_dprob_workspace(slots["dprob"], torch.ones_like(wanted["dprob_tensor"]))
    dbias = op.reduce_dbias_workspace(slots["dbias"], offsets)
    assert same_bits(dprob, wanted["dprob_tensor"] + 1)
    assert same_bits(dbias[[0, 2, 3, 4]], wanted["dbias_tensor"][[0, 2, 3, 4]])
    assert dbias[1].isnan().all()


@on_engines("reference")
@pytest.mark.parametrize("case", [FORWARD, BACKWARD], ids=["forward", "backward"])
def test_a_uint8_operand_whose_shape_counts_values(engine, device, case):
    """It has a byte for each value, of which the first half hold them all."""
    call = GroupedCall(case, device)
    for name in ("a_tensor", "b_tensor"):
        packed = oracle.bits(call.inputs[name]).permute(2, 0, 1)
        memory = torch.cat((packed.flatten(), torch.full((packed.numel(),), oracle.POISON, dtype=torch.uint8)))
        call.inputs[name] = memory.view(*packed.shape[:2], -1).permute(1, 2, 0)
    call.wrap().check(engine)
    call.execute().check(engine)


@on_engines("triton", "mma", "hopper")
def test_a_captured_graph_follows_new_pointers_and_routing(engine, device):
    case = replace(ALIGNED, backward=True, pointers=True, majors="knn")
    first, second = (GroupedCall(each, device) for each in (case, replace(case, offsets=(0, 384, 520), seed=1)))
    graph, result = captured(first.wrapper)
    for name, tensor in second.inputs.items():
        oracle.bits(first.inputs[name]).copy_(oracle.bits(tensor))
    graph.replay()
    second.keep(result).check(engine)


POINTED = replace(BACKWARD, pointers=True)
ADDRESSES = torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (FORWARD, {"b_ptrs": ADDRESSES}, "b_ptrs was given.*either"),
        (BACKWARD, {"sfb_ptrs": ADDRESSES}, "sfb_ptrs was given.*either"),
        (BACKWARD, {"b_tensor": None}, "b_tensor is None"),
        (BACKWARD, {"c_tensor": None}, "c_tensor is None"),
        (BACKWARD, {"c_tensor": torch.ones(45, 71, 1)}, "c_tensor has shape"),
        (BACKWARD, {"dprob_tensor": torch.ones(45, 1, 1, dtype=BF16)}, "dprob_tensor is torch.bfloat16"),
        (BACKWARD, {"alpha_tensor": torch.ones(4, dtype=torch.int32)}, "alpha_tensor is torch.int32"),
        (BACKWARD, {"tanh_clamp_scale": 0.0}, "tanh_clamp_scale"),
        (replace(ALIGNED, backward=True), {"norm_const_tensor": None}, "norm_const_tensor is None"),
        (POINTED, {"sfb_ptrs": None}, "sfb_ptrs is None"),
        (POINTED, {"sfb_ptrs": ADDRESSES[:3]}, "sfb_ptrs has shape"),
        (POINTED, {"b_ptrs": ADDRESSES.int()}, "b_ptrs is torch.int32"),
        (POINTED, {"b_ptrs": ADDRESSES[None]}, "b_ptrs has shape"),
        (POINTED, {"b_ptrs": ADDRESSES}, r"b_ptrs\[1\] is 0"),
        (POINTED, {"n": None}, "n is None"),
        (POINTED, {"b_dtype": None}, "b_dtype is None"),
        (POINTED, {"b_dtype": E4M3}, "b_dtype is torch.float8_e4m3fn"),
        (POINTED, {"b_major": "n"}, "b_major is 'n'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrapper_names_the_argument_at_fault(case, changes, message):
    with pytest.raises(ValueError, match=message):
        GroupedCall(case, "cpu").wrapper(**changes)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (FORWARD, {"num_experts": 4}, "either sample_b"),
        (FORWARD, {"sample_sfb": None}, "sample_sfb is None"),
        (FORWARD, {"sample_prob": None}, "sample_prob is None"),
        (POINTED, {"b_shape": (72, 64)}, "b_shape must have that K"),
        (POINTED, {"num_experts": 3}, r"sample_alpha has shape .* = \(3,\)"),
        (ALIGNED, {"sample_d_col": None}, "sample_d_col is None"),
        (ALIGNED, {"sample_sfd_col": torch.ones(136, 17, 1).to(oracle.E8M0)}, "sample_sfd_col .* discrete_col_sfd"),
        (replace(ALIGNED, backward=True), {"sample_sfd_col_d_srelu": None}, "sample_sfd_col_d_srelu is None"),
        (BACKWARD, {"sample_d_srelu": torch.ones(45, 72, 1)}, "sample_d_srelu .* dtype of sample_d_row"),
        (BACKWARD, {"deterministic": True}, "sample_dprob_workspace is None"),
        (BACKWARD, {"deterministic": True, "sample_dprob_workspace": torch.ones(45, 2, 1)}, r"must be \(45, 1, 1\)"),
        (BACKWARD, {"sample_dprob_workspace": torch.ones(45, 1, 1)}, "only deterministic=True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_class_names_the_argument_at_fault(case, changes, message):
    with pytest.raises(ValueError, match=message):
        GroupedCall(case, "cpu").allocate().op(**changes).check_support()


@pytest.mark.parametrize(
    ("case", "name"), [(replace(FORWARD, bias_dtype=BF16), "bias_tensor"), (BACKWARD, "dbias_tensor")]
)
def test_execute_misses_a_tensor_that_had_a_sample(case, name):
    with pytest.raises(ValueError, match=f"{name} is None"):
        GroupedCall(case, "cpu").execute(**{name: None})
