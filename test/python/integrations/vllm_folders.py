"""Tiny Nemotron-H folders from each writer, and the oracle's reading of them."""

import copy
import json

import oracle
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, EXPERTS, TOP_K, ROUTED_SCALE = 64, 4, 2, 2.5
MAMBA, MLP, ATTENTION, MOE = EVERY_KIND = ("mamba", "mlp", "attention", "moe")
TOKENS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))


def tiny_model(intermediate=96, layers=EVERY_KIND, **options):
    torch.manual_seed(0)
    config = transformers.NemotronHConfig(
        architectures=["NemotronHForCausalLM"],
        layers_block_type=list(layers),
        vocab_size=96,  # which vLLM pads
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        mamba_num_heads=4,
        mamba_head_dim=32,
        n_groups=2,
        ssm_state_size=16,
        chunk_size=16,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        routed_scaling_factor=ROUTED_SCALE,
        intermediate_size=intermediate,
        moe_intermediate_size=intermediate,
        moe_shared_expert_intermediate_size=intermediate,
        **options,
    )
    model = transformers.NemotronHForCausalLM(config)
    for index, parameter in enumerate(model.parameters()):
        # Scales that differ from row to row, block to block and tensor to tensor.
        parameter.data.add_(0.05 * (1 + index % 3) * torch.randn_like(parameter) * torch.rand_like(parameter))
    return model.bfloat16().eval()


def write_with_modelopt(folder, model, recipe, unquantized=()):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(quantization, recipe))
    quantization.quantize(model, config, lambda model: model(TOKENS))
    for name, module in model.named_modules():
        if name.endswith("quantizer") and any(part in name for part in unquantized):
            module.disable()
    export_hf_checkpoint(model, export_dir=folder)


def write_with_compressed_tensors(folder, model, preset):
    """Every layer has its own global scale, Q, K and V included, and the `lm_head` is quantized too."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for mixer in (each for each in list(model.modules()) if hasattr(each, "experts")):
        stacked, mixer.experts = mixer.experts, torch.nn.ModuleList(torch.nn.Module() for _ in range(EXPERTS))
        for name, weights in stacked.named_parameters():
            for expert, weight in zip(mixer.experts, weights.detach(), strict=True):
                expert.add_module(name, torch.nn.Linear(*weight.shape[::-1], bias=False))
                expert.get_submodule(name).weight.data = weight.clone()

    scheme = quantization.preset_name_to_scheme(preset, ["Linear", "lm_head"])
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"all": scheme}))
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weight, global_scale = layer.weight.data, getattr(layer, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(300.0)
        ends = weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)
        layer.weight_scale.data.copy_(calculate_qparams(*ends, scheme.weights, global_scale)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    state = {name.replace("model.", "backbone.", 1): each for name, each in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=state, save_original_format=False)
    compressor.update_config(folder)


def edit_json(file, edit):
    contents = json.loads(file.read_text())
    edit(contents)
    file.write_text(json.dumps(contents))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


class Folder:
    """Float64 values by the checkpoint's names. It shares no code with the package, vLLM or the writers."""

    def __init__(self, path):
        self.tensors = {name: each for file in path.glob("*.safetensors") for name, each in load_file(file).items()}

    def get(self, name):
        return self.tensors[name].double() if name in self.tensors else None

    def blocks(self, layer):
        """Codes times block scales, and the global scale."""
        data = self.tensors.get(f"{layer}.weight_packed", self.tensors.get(f"{layer}.weight"))
        if data.dtype != torch.uint8:
            return data.double(), 1.0
        codes, scales = oracle.read(data[..., None])[0], self.tensors[f"{layer}.weight_scale"]
        scales = oracle.decode(scales.view(oracle.E8M0) if scales.dtype == torch.uint8 else scales)
        multiplier, divisor = (self.get(f"{layer}.{name}") for name in ("weight_scale_2", "weight_global_scale"))
        global_scale = float(multiplier or 1) / float(divisor or 1)
        return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1), global_scale

    def linear(self, layer, x):
        blocks, global_scale = self.blocks(layer)
        bias = self.get(f"{layer}.bias")
        return x @ blocks.T * global_scale + (0 if bias is None else bias)

    def mlp(self, name, x):
        return self.linear(f"{name}.down_proj", self.linear(f"{name}.up_proj", x).relu() ** 2)

    def experts(self, name, x, ids, weights):
        return sum(
            (weights * (ids == expert)).sum(1, keepdim=True) * self.mlp(f"{name}.experts.{expert}", x)
            for expert in range(EXPERTS)
        )

    def moe(self, name, x):
        scores = self.linear(f"{name}.gate", x).sigmoid()
        ids = (scores + self.get(f"{name}.gate.e_score_correction_bias")).topk(TOP_K).indices
        weights = scores.gather(1, ids)
        weights = weights / weights.sum(1, keepdim=True) * ROUTED_SCALE
        return self.experts(name, x, ids, weights) + self.mlp(f"{name}.shared_experts", x)
