"""The plugin in the real vLLM, on the CPU."""

import gc
import importlib.util
import itertools
import os
import pickle
import shutil
import subprocess
import sys
from functools import cache
from unittest import mock

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM; see docs/vllm.md", allow_module_level=True)

import torch
import vllm_on_cpu  # before vLLM, whose environment it sets

# isort: split
import vllm_checks
from mlp_oracle import assert_close
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.compilation.counter import compilation_counter
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm_checks import X, check_model, served
from vllm_folders import (
    HIDDEN,
    MLP,
    MOE,
    TOKENS,
    TOP_K,
    edit_json,
    edit_tensors,
    tiny_model,
    write_with_compressed_tensors,
    write_with_modelopt,
)
from vllm_on_cpu import FLAG, MAX_TOKENS, call, configure, loaded

import cudnn_srelu
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.integrations.vllm import experts, linear, scheme

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the writers', about calibrating a toy


def names(index, *layers):
    return {f"backbone.layers.{index}.mixer.{layer}" for layer in layers}


IN_MAMBA, IN_ATTENTION = names(0, "in_proj", "out_proj"), names(2, "qkv_proj", "o_proj")
IN_MLP, IN_MOE = names(1, "up_proj", "down_proj"), names(3, "shared_experts.up_proj", "shared_experts.down_proj")
FEED_FORWARD = IN_MLP | IN_MOE | names(3, "experts")
BACKBONE = IN_MAMBA | IN_ATTENTION | FEED_FORWARD


def as_nemotron_3_nano(folder):
    """Attention is left in bf16, and only hf_quant_config.json declares the scheme."""
    write_with_modelopt(folder, tiny_model(), "NVFP4_DEFAULT_CFG", ("q_proj", "k_proj", "v_proj", "o_proj"))
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))


def as_mixed_precision(folder):
    """As Nemotron 3 Super's, which names each quantized layer. The model has no fifth."""
    write_with_modelopt(folder, tiny_model(), "NVFP4_DEFAULT_CFG", ("layers.0.", "layers.2."))
    layers = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in FEED_FORWARD}
    layers["backbone.layers.4.mixer.up_proj"] = {"quant_algo": "FP8"}
    declared = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=declared))


def with_our_export(folder, format, others=None):
    """`others` is the format of the layers outside the MLPs and experts."""
    model = tiny_model()
    cudnn_srelu.nn.convert(model, format)
    cudnn_srelu.nn.convert(model, others or format, linears=True)
    cudnn_srelu.nn.export(model, folder)


WRITERS = {
    "ours-nvfp4": lambda folder: with_our_export(folder, "nvfp4"),
    "ours-mxfp4": lambda folder: with_our_export(folder, "mxfp4"),
    "ours-mixed": lambda folder: with_our_export(folder, "mxfp4", "nvfp4"),
    "modelopt-nvfp4": as_nemotron_3_nano,
    "modelopt-w4a16": lambda folder: write_with_modelopt(folder, tiny_model(), "W4A16_NVFP4_CFG"),
    "modelopt-mxfp4": lambda folder: write_with_modelopt(folder, tiny_model(480), "MXFP4_DEFAULT_CFG"),
    "modelopt-mixed": as_mixed_precision,
    "modelopt-fp8": lambda folder: write_with_modelopt(folder, tiny_model(), "FP8_DEFAULT_CFG"),
    "compressed-nvfp4": lambda folder: write_with_compressed_tensors(folder, tiny_model(464, use_bias=True), "NVFP4"),
    "compressed-mxfp4": lambda folder: write_with_compressed_tensors(folder, tiny_model(32), "MXFP4"),
    "compressed-mxfp8": lambda folder: write_with_compressed_tensors(folder, tiny_model(), "MXFP8"),
    # The CUDA wheel cannot run attention or Mamba here, so this is the one that runs whole.
    "feed-forward": lambda folder: write_with_compressed_tensors(folder, tiny_model(layers=(MLP, MOE)), "NVFP4A16"),
    "bf16": lambda folder: tiny_model().save_pretrained(folder),
}


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    """Gives each of `WRITERS`' folders by name."""

    @cache
    def write(name):
        WRITERS[name](path := tmp_path_factory.mktemp(name))
        return path

    with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(tmp_path_factory.mktemp("cache"))), vllm_on_cpu.stubbed():
        yield write


@pytest.fixture
def load(tmp_path):
    numbers = itertools.count()
    return lambda config: loaded(config, tmp_path / f"rendezvous{next(numbers)}")


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("ours-nvfp4", BACKBONE),
        ("ours-mxfp4", BACKBONE),
        ("ours-mixed", BACKBONE),
        ("modelopt-nvfp4", BACKBONE - IN_ATTENTION),
        ("modelopt-w4a16", BACKBONE),
        ("modelopt-mxfp4", BACKBONE),
        ("modelopt-mixed", FEED_FORWARD),
        ("compressed-nvfp4", BACKBONE | {"lm_head"}),
        ("compressed-mxfp4", BACKBONE | {"lm_head"}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_every_layer_agrees_with_its_folder(folder, load, name, ours):
    config = configure(folder(name), *FLAG)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))  # its way to a worker
    with load(config) as model:
        assert check_model(config, model, folder(name)) == ours


def test_parts_share_a_gemm_if_they_share_a_global_scale(folder, load):
    with load(configure(folder("compressed-nvfp4"), *FLAG)) as model:
        widths = {name: [each.out_features for each in served(model)[name].cudnn_srelu] for name in IN_ATTENTION}
        assert sorted(widths.values()) == [[HIDDEN], [128, 64, 64]]
        in_proj = model.model.layers[0].mixer.in_proj
        assert (len(in_proj.output_sizes), len(in_proj.cudnn_srelu)) == (5, 1)


def test_two_ranks_with_tensor_and_expert_parallelism(folder, tmp_path):
    arguments = tmp_path, folder("compressed-nvfp4"), folder("modelopt-mxfp4"), folder("compressed-mxfp4")
    configure(arguments[1])  # fills vLLM's cache of model classes, which each rank would do otherwise
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen([sys.executable, vllm_checks.__file__, rank, *arguments], env=environment) for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_vllm_compiles_the_whole_model_once_for_every_batch(folder, load):
    """vLLM drops the compiler's guards, so whatever depended on the first batch's size would go wrong."""

    def hidden_states(*flags):
        config = configure(folder("feed-forward"), *FLAG, *flags)
        with load(config) as model, record() as launches:
            results = [call(config, model, TOKENS[0, :count], torch.arange(count)) for count in (24, 5, 1)]
        assert len(launches) == 3 * 6
        return torch.cat(results)

    eager = hidden_states()
    with compilation_counter.expect(num_graphs_seen=1, num_backend_compilations=1):
        # Inductor's passes would look for vLLM's CUDA kernels.
        compiled = hidden_states("--no-enforce-eager", "-cc.mode=3", "-cc.backend=eager", "-cc.compile_sizes=[]")
    assert_close(compiled, eager)


def test_loading_warms_each_layer_up_and_frees_vllms_copy(folder, load):
    take, scales = scheme.Scheme.take, []

    def watch(*arguments):
        taken = take(*arguments)
        scales.append(StorageWeakRef(taken.scales.untyped_storage()))
        return taken

    warm_up = mock.Mock(wraps=cudnn_srelu.nn.warm_up)
    with (
        mock.patch.object(scheme.Scheme, "take", watch),
        mock.patch.object(linear, "warm_up", warm_up),
        mock.patch.object(experts, "warm_up", warm_up),
        load(configure(folder("feed-forward"), *FLAG)) as model,
    ):
        warmed = {each.args[0]: each.kwargs for each in warm_up.call_args_list}
        assert list(warmed) == [layer.cudnn_srelu for layer in served(model).values()]
        assert {each["max_tokens"] for each in warmed.values()} == {MAX_TOKENS}
        assert [each["top_k"] for each in warmed.values() if "top_k" in each] == [TOP_K]
        # The codes are shared with ours and the scales are rearranged, so theirs must be gone.
        gc.collect()
        assert len(scales) == 7 and all(each.expired() for each in scales)
        with pytest.raises(RuntimeError, match="cannot reload weights"):
            model.lm_head.quant_method.process_weights_after_loading(model.lm_head)


@pytest.mark.parametrize("name", ["feed-forward", "compressed-mxfp4"])
def test_dummy_weights_load(folder, load, name):
    config = configure(folder(name), *FLAG, "--load-format", "dummy")
    with load(config) as model:
        assert call(config, model.model.layers[-1].mixer, X.clone()).isfinite().all()


def test_allow_fp8_comes_from_the_engine_config(folder, load, tmp_path):
    (path := tmp_path / "engines.yaml").write_text("version: 1\nallow_fp8: true\n")
    with load(configure(folder("feed-forward"), *FLAG)) as model:
        mlp, routed = model.model.layers[0].mixer, served(model)["backbone.layers.1.mixer.experts"]
        routing = torch.ones(len(X), TOP_K), torch.zeros(len(X), TOP_K, dtype=torch.int32)
        for function, *arguments in ((mlp, X), (routed.forward_modular, X, *routing)):
            assert not cudnn_srelu.explain(function, *arguments).problem["allow_fp8"]
            with cudnn_srelu.engine_config(path):
                assert cudnn_srelu.explain(function, *arguments).problem["allow_fp8"]


def method_of_experts(config, **options):
    with skip_checkpoint_backend_selection():  # vLLM has no FP4 kernel for this CPU
        runner = FusedMoEFactory(
            4, 2, HIDDEN, 96, quant_config=config.quant_config, prefix=f"more.{len(options)}.experts", **options
        )
    return type(runner.routed_experts.quant_method)


def test_what_we_do_not_serve_stays_with_vllm(folder, load):
    relu2 = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    with load(config := configure(folder("modelopt-nvfp4"), *FLAG)):
        assert method_of_experts(config, **relu2) is experts.CudnnSreluExpertsMethod
        assert method_of_experts(config, activation="silu") is modelopt.ModelOptNvFp4FusedMoE
        assert method_of_experts(config, **relu2, apply_router_weight_on_input=True) is modelopt.ModelOptNvFp4FusedMoE
    with load(config := configure(folder("modelopt-mixed"), *FLAG)) as model:
        in_fp8 = config.quant_config.get_quant_method(model.lm_head, "model.layers.4.mixer.up_proj")
        assert type(in_fp8) is modelopt.ModelOptLinearMethod
    with load(config := configure(folder("modelopt-mxfp4"), *FLAG)), pytest.raises(ValueError, match="is silu"):
        method_of_experts(config, activation="silu")


def test_without_the_flag_vllm_keeps_its_own_config(folder):
    assert type(configure(folder("modelopt-nvfp4")).quant_config) is modelopt.ModelOptNvFp4Config


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bf16", "has no quantization_config"),
        ("modelopt-fp8", "this model is modelopt FP8; start vLLM without the flag"),
        ("compressed-mxfp8", "this model is compressed-tensors mxfp8-quantized"),
    ],
)
def test_a_model_with_nothing_for_us_is_refused(folder, name, message):
    with pytest.raises(ValueError, match=message):
        configure(folder(name), *FLAG)


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("0.mixer.up_proj.weight_scale", None, r"0\.mixer\.up_proj\.weight_scale is missing"),
        ("1.mixer.experts.2.down_proj.weight_global_scale", None, r"experts\.w2_weight_global_scale is missing"),
        ("0.mixer.down_proj.weight_packed", torch.ones(HIDDEN, 96), r"down_proj\.weight_packed is torch\.float32"),
        ("0.mixer.down_proj.pre_quant_scale", torch.ones(96), "pre_quant_scale"),
    ],
)
def test_a_damaged_folder_is_refused(folder, load, tmp_path, tensor, value, message):
    path, name = shutil.copytree(folder("feed-forward"), tmp_path / "damaged"), f"backbone.layers.{tensor}"
    edit_tensors(path, lambda tensors: tensors.pop(name) if value is None else tensors.update({name: value}))
    with pytest.raises(ValueError, match=message), load(configure(path, *FLAG)):
        pass
