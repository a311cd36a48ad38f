"""Bad input raises a ValueError that names the argument, and writes nothing."""

from dataclasses import replace

import oracle
import pytest
import torch
from gemm_calls import Call, Case, PlainCall, PlainCase, on_engines, packed
from oracle import BF16, E4M3, E5M2, E8M0, FP16, FP32

FP4 = Case("nvfp4", (40, 96, 128, 2))
FP8 = Case("mxfp8", (40, 96, 128, 2), d_dtype=E4M3)
BACKWARD = replace(FP4, backward=True)
GROUPED = replace(FP4, offsets=(7, 40), bias_dtype=BF16)


def as_dtype(dtype):
    return lambda tensor: oracle.poisoned(tensor.shape, tensor.stride(), dtype, "cpu")


def shorter(axis):
    return lambda tensor: tensor.narrow(axis, 0, tensor.shape[axis] - 1)


def elsewhere(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def m_major(tensor):
    return oracle.poisoned_matrix(*tensor.shape, tensor.dtype, "cpu", column_major=True)


def changed(arguments, changes):
    """A change is a new value, or a function of the old one."""
    return {name: change(arguments[name]) if callable(change) else change for name, change in changes.items()}


def naming(*names):
    """A message that has one of these arguments, as the constructor or `execute` spells it."""
    stems = "|".join(name.removesuffix("_tensor") for name in names)
    return rf"\b(sample_)?({stems})(_tensor)?\b" if len(stems) > 3 else rf"\b(sample_({stems})|({stems})_tensor)\b"


TENSOR_FAULTS = {
    "a_is_not_low_precision": (FP4, {"a_tensor": as_dtype(BF16), "b_tensor": as_dtype(BF16)}),
    "b_differs_from_a": (FP8, {"b_tensor": as_dtype(E5M2)}),
    "sfb_differs_from_sfa": (FP4, {"sfb_tensor": as_dtype(E8M0)}),
    "sfd_differs_from_sfa": (FP8, {"sfd_tensor": as_dtype(E4M3)}),
    "scales_are_fp32": (FP4, {"sfa_tensor": as_dtype(FP32), "sfb_tensor": as_dtype(FP32)}),
    "prob_is_bf16": (FP4, {"prob_tensor": as_dtype(BF16)}),
    "c_is_int32": (FP4, {"c_tensor": as_dtype(torch.int32)}),
    "d_is_fp64": (FP4, {"d_tensor": as_dtype(torch.float64)}),
    "amax_is_fp16": (FP4, {"amax_tensor": as_dtype(FP16)}),
    "norm_const_is_bf16": (FP8, {"norm_const_tensor": as_dtype(BF16)}),
    "fp8_d_without_sfd": (FP8, {"sfd_tensor": None}),
    "fp8_d_without_norm_const": (FP8, {"norm_const_tensor": None}),
    "no_prob": (FP4, {"prob_tensor": None}),
    "a_has_two_axes": (FP4, {"a_tensor": lambda a: a[..., 0]}),
    "a_is_an_array": (FP4, {"a_tensor": lambda a: oracle.bits(a).numpy()}),
    "b_has_another_k": (FP8, {"b_tensor": shorter(1)}),
    "a_has_another_l": (FP4, {"a_tensor": shorter(2)}),
    "c_has_another_m": (FP4, {"c_tensor": shorter(0)}),
    "d_has_another_n": (FP4, {"d_tensor": shorter(1)}),
    "prob_has_another_m": (FP4, {"prob_tensor": shorter(0)}),
    "sfa_is_too_short": (FP4, {"sfa_tensor": shorter(4)}),
    "sfb_has_another_l": (FP4, {"sfb_tensor": shorter(5)}),
    "sfd_is_too_short": (FP8, {"sfd_tensor": shorter(3)}),
    "row_major_scales_are_too_narrow": (replace(FP4, scale_layout="rows"), {"sfa_tensor": shorter(1)}),
    "amax_has_two_elements": (FP4, {"amax_tensor": torch.zeros(2)}),
    "norm_const_has_two_elements": (FP8, {"norm_const_tensor": torch.ones(2)}),
    "c_and_d_differ_in_layout": (FP4, {"c_tensor": m_major}),
    "d_overlaps_itself": (FP4, {"d_tensor": lambda d: d[..., :1].expand_as(d)}),
    "b_is_on_another_device": (FP4, {"b_tensor": elsewhere}),
    "amax_is_on_another_device": (FP4, {"amax_tensor": elsewhere}),
    "dprob_is_bf16": (BACKWARD, {"dprob_tensor": as_dtype(BF16)}),
    "dprob_has_another_m": (BACKWARD, {"dprob_tensor": shorter(0)}),
    "the_gradient_is_fp8": (BACKWARD, {"c_tensor": as_dtype(E4M3)}),
    "the_gradient_has_another_n": (BACKWARD, {"c_tensor": shorter(1)}),
}


def assert_refused(call, op, changes, pattern):
    before = {name: oracle.memory_of(tensor) for name, tensor in (call.inputs | call.outputs).items()}
    with pytest.raises(ValueError, match=pattern):
        op.execute(**call.inputs | call.outputs | changes)
    for name, tensor in (call.inputs | call.outputs).items():
        assert torch.equal(before[name], oracle.memory_of(tensor)), f"the refused call wrote to {name}"


@on_engines("reference")
@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_a_faulty_tensor(engine, device, fault):
    case, changes = TENSOR_FAULTS[fault]
    call = Call(case, device)
    op = call.allocate().compiled()
    call.execute(op).allocate()  # a good call first, so that nothing remembered lets the bad one through
    changes = changed(call.inputs | call.outputs, changes)
    with pytest.raises(ValueError, match=naming(*changes)):
        call.op(**changes).check_support()
    assert_refused(call, op, changes, naming(*changes))
    call.execute(op).check(engine)


def lying_in(tensor, host):
    """A tensor like `tensor` in the memory of `host`."""
    memory = torch.empty(0, dtype=tensor.dtype).set_(host.untyped_storage())
    return memory.as_strided(
        tensor.shape, tensor.stride(), host.storage_offset() * host.element_size() // tensor.element_size()
    )


@on_engines("reference")
@pytest.mark.parametrize(
    ("case", "guest", "host"),
    [
        (FP4, "d_tensor", "c_tensor"),
        (FP4, "amax_tensor", "d_tensor"),
        (FP4, "amax_tensor", "prob_tensor"),
        (FP4, "a_tensor", "c_tensor"),
        (FP4, "sfb_tensor", "d_tensor"),
        (FP8, "sfd_tensor", "sfa_tensor"),
        (FP8, "norm_const_tensor", "amax_tensor"),
        (BACKWARD, "d_tensor", "c_tensor"),
        (BACKWARD, "dprob_tensor", "prob_tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_output_that_overlaps_another_tensor(engine, device, case, guest, host):
    call = Call(case, device)
    op = call.allocate().compiled()
    tensors = call.inputs | call.execute(op).allocate().outputs
    assert_refused(call, op, {guest: lying_in(tensors[guest], tensors[host])}, naming(guest))


@on_engines("reference")
def test_outputs_may_share_a_buffer_and_inputs_their_memory(engine, device):
    call = Call(Case("nvfp4", (96, 96, 128, 1)), device).allocate()
    call.b, call.inputs["b_tensor"], call.inputs["sfb_tensor"] = (
        call.a,
        call.inputs["a_tensor"],
        call.inputs["sfa_tensor"],
    )
    for axis, shape in enumerate([(192, 96, 1), (96, 192, 1)]):
        call.outputs["c_tensor"], call.outputs["d_tensor"] = oracle.poisoned_matrix(*shape, BF16, device).chunk(2, axis)
        call.compiled().execute(**call.inputs, **call.outputs)
        call.check(engine)


@on_engines("reference")
def test_execute_keeps_to_the_samples_dtypes(engine, device):
    call = Call(FP4, device).execute().allocate()
    assert_refused(call, call.compiled(), changed(call.outputs, {"d_tensor": as_dtype(FP16)}), r"d_tensor.*float16")


def test_a_message_says_what_it_got_and_what_it_needs():
    call = Call(FP4, "cpu").allocate()
    with pytest.raises(ValueError, match=r"sample_prob.*bfloat16.*float32"):
        call.op(prob_tensor=call.inputs["prob_tensor"].bfloat16()).check_support()
    with pytest.raises(ValueError, match=r"sample_d.*\(40, 95, 2\).*\(40, 96, 2\)"):
        call.op(d_tensor=call.outputs["d_tensor"][:, 1:]).check_support()


@pytest.mark.parametrize(
    "option",
    [
        {"acc_dtype": FP16},
        {"sf_vec_size": 8},
        {"sf_vec_size": 64},
        {"mma_tiler_mn": (64, 128)},
        {"mma_tiler_mn": (128, 96)},
        {"mma_tiler_mn": (128,)},
        {"cluster_shape_mn": (3, 1)},
        {"cluster_shape_mn": (0, 1)},
        {"alpha": "large"},
        {"alpha": torch.ones(1, dtype=BF16)},
    ],
    ids=str,
)
@pytest.mark.parametrize("case", [FP4, BACKWARD], ids=["forward", "backward"])
def test_a_faulty_option(case, option):
    call = Call(case, "cpu").allocate()
    with pytest.raises(ValueError, match=next(iter(option))):
        call.op(**option).check_support()
    with pytest.raises(ValueError, match=next(iter(option))):
        call.wrapper(**option)


@pytest.mark.parametrize(
    ("case", "changes", "pattern"),
    [
        (replace(FP4, format="mxfp4"), {"sfa_tensor": as_dtype(E4M3), "sfb_tensor": as_dtype(E4M3)}, "sf_vec_size"),
        (FP8, {"sf_vec_size": 16}, "sf_vec_size"),
        (FP4, {"d_dtype": E4M3, "norm_const_tensor": torch.ones(1)}, "d_dtype"),
        (FP8, {"norm_const_tensor": None}, "norm_const_tensor"),
        (FP4, {"c_major": "k"}, "c_major"),
        (FP4, {"c_dtype": torch.int8}, "c_dtype"),
        (FP4, {"d_dtype": "bfloat61"}, "d_dtype"),
        (FP4, {"stream": "fast"}, "stream"),
        (FP4, {"masked_m": torch.ones(2, dtype=torch.int64)}, "masked_m"),
        (FP4, {"masked_m": torch.ones(3, dtype=torch.int32)}, "masked_m"),
        (FP4, {"masked_m": torch.ones(2, dtype=torch.int32), "expected_m": -1}, "expected_m"),
        (BACKWARD, {"d_major": "k"}, "d_major"),
        (GROUPED, {"padded_offsets": torch.Tensor.long}, "padded_offsets"),
        (GROUPED, {"padded_offsets": shorter(0)}, "padded_offsets"),
        (GROUPED, {"padded_offsets": None}, "padded_offsets"),
        (GROUPED, {"alpha_tensor": torch.ones(3)}, "alpha_tensor"),
        (GROUPED, {"bias_tensor": shorter(0)}, "bias_tensor"),
        (GROUPED, {"a_tensor": lambda a: a.expand(-1, -1, 2)}, "a_tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_wrapper_call(case, changes, pattern):
    call = Call(case, "cpu")
    with pytest.raises(ValueError, match=pattern):
        call.wrapper(**changed(call.inputs, changes))


def test_the_class_refuses_fp4_input_with_fp8_d():
    with pytest.raises(ValueError, match="sample_d"):
        Call(replace(FP4, d_dtype=E4M3), "cpu").allocate().op().check_support()


def test_a_jax_array_is_refused_by_name():
    array = type("ArrayImpl", (), {"__module__": "jaxlib._jax", "shape": (40, 64, 2)})()
    with pytest.raises(ValueError, match=r"a_tensor.*JAX"):
        Call(FP4, "cpu").wrapper(a_tensor=array)


PLAIN = PlainCase(size=(40, 96, 128, 1))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"a": torch.ones(40, 128)}, r"^a\b.*float32"),
        ({"b": torch.ones(96, 128, dtype=BF16)}, r"^b\b.*bfloat16"),
        ({"b": packed("nvfp4", oracle.random_operand("nvfp4", 96, 64, seed=0), "cpu")}, r"\bb\b.*64"),
        ({"prob": torch.ones(41)}, "prob"),
        ({"bias": torch.ones(95)}, "bias"),
        ({"activation": "gelu"}, "activation"),
        ({"out_dtype": torch.int8}, "out_dtype"),
        ({"out_format": "int4"}, "format"),
        ({"out_format": "nvfp4"}, "out_global_scale"),
        ({"out_format": "nvfp4", "out_global_scale": 0.0}, "out_global_scale"),
        ({"out_global_scale": 2.0}, "out_global_scale"),
        ({"a_scale": torch.ones(())}, "a_scale"),
        ({"offsets": torch.ones(1, dtype=torch.int32), "masked_m": torch.ones(1, dtype=torch.int32)}, "masked_m"),
    ],
    ids=lambda value: "" if isinstance(value, str) else "+".join(value),
)
def test_a_faulty_plain_call(changes, pattern):
    with pytest.raises(ValueError, match=pattern):
        PlainCall(PLAIN, "cpu").function(**changes)


@pytest.mark.gpu
def test_a_cpu_tensor_among_gpu_ones():
    call = Call(FP4, "cuda").allocate()
    with pytest.raises(ValueError, match=r"prob.*cpu"):
        call.op(prob_tensor=call.inputs["prob_tensor"].cpu()).check_support()
