"""A trained feed-forward layer on real text, through NVIDIA's import path."""

import os

import oracle
import pytest
import torch
from safetensors.torch import load_file

import cudnn_srelu

MODEL = "google-t5/t5-small"
TEXT = """summarize: It is a truth universally acknowledged, that a single man in possession of a good fortune, must be
in want of a wife. However little known the feelings or views of such a man may be on his first entering a
neighbourhood, this truth is so well fixed in the minds of the surrounding families, that he is considered as the
rightful property of some one or other of their daughters. "My dear Mr. Bennet," said his lady to him one day, "have
you heard that Netherfield Park is let at last?" Mr. Bennet replied that he had not. "But it is," returned she; "for
Mrs. Long has just been here, and she told me all about it." Mr. Bennet made no answer."""  # Jane Austen, 1813


def first_feed_forward_layer():
    """The weight of the encoder's first up projection, and its input on TEXT."""
    transformers = pytest.importorskip("transformers")
    model = transformers.T5EncoderModel.from_pretrained(MODEL).eval()
    projection, inputs = model.encoder.block[0].layer[-1].DenseReluDense.wi, []
    projection.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return {"x": inputs[0], "weight": projection.weight.detach()}


@pytest.fixture(scope="module")
def layer(pytestconfig):
    path = pytestconfig.getoption("activations")
    if path:
        return load_file(path)
    try:
        return first_feed_forward_layer()
    except OSError as error:  # how transformers says that it can neither download the model nor find it on disk
        if os.environ.get("CI", "").lower() == "true":
            raise
        pytest.skip(f"{MODEL} cannot be downloaded, and --activations was not given: {str(error).splitlines()[0]}")


@pytest.fixture
def installed():
    cudnn_srelu.install()
    yield
    cudnn_srelu.uninstall()


# Rounding to the nearest value moves an FP8 element by at most 1/16 of itself, and an FP4 element by about 1/5.
@pytest.mark.parametrize(("format", "quantization_error"), [("nvfp4", 1 / 5), ("mxfp4", 1 / 5), ("mxfp8", 1 / 16)])
def test_a_trained_layer_matches_the_oracle(engine, device, layer, installed, format, quantization_error):
    from cudnn import gemm_srelu_wrapper_sm100

    x, weight = layer["x"], layer["weight"]
    a, b = cudnn_srelu.quantize(x.to(device), format), cudnn_srelu.quantize(weight.to(device), format)
    alpha, block = a.global_scale.item() * b.global_scale.item(), oracle.FORMATS[format].block
    prob = oracle.uniform(len(x), 1, 1, seed=0).to(device, torch.float32)
    with oracle.PoisonedAllocations():
        c, d, amax, _ = gemm_srelu_wrapper_sm100(a.data, b.data, a.scales, b.scales, prob, alpha, sf_vec_size=block)

    values = [oracle.dequantized(each.data, each.scales, block) for each in (a, b)]
    sums = oracle.product(*values, oracle.may_use_fp8_cores(engine, format, c.dtype, d.dtype))
    wanted_c, wanted_d = oracle.forward(sums, oracle.read(prob), alpha)
    oracle.assert_stored("C", c, wanted_c)
    oracle.assert_stored("D", d, wanted_d)
    if format != "mxfp8":
        oracle.assert_amax(amax, wanted_d)
    unquantized = x.double() @ weight.double().T
    assert (oracle.read(c)[0] - unquantized).norm() < quantization_error * unquantized.norm()
