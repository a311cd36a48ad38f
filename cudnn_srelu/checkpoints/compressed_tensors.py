"""compressed-tensors' schema: the names of a layer's tensors, and which of its schemes are ours. We only read it."""

from collections.abc import Iterator

from cudnn_srelu.checkpoints.json_files import Json, mapping

METHOD = "compressed-tensors"

# FP4 has these names, and both global scales are the reciprocals of ModelOpt's. FP8 has ModelOpt's names.
NAMES = DATA, GLOBAL_SCALE, INPUT_SCALE = "weight_packed", "weight_global_scale", "input_global_scale"

_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")


def check_transforms(declared: Json, file: str) -> None:
    for name, transform in _groups(mapping(declared.get("transform_config"))):
        uses = transform.get("apply") or []
        for use in uses if isinstance(uses, list) else [uses]:
            if (location := mapping(use).get("location")) not in _FOLDED_INTO_WEIGHTS:
                raise ValueError(
                    f"{file} has the online {transform.get('type')} transform {name!r} at {location!r} in its "
                    "transform_config; only transforms that are folded into the weights can be computed"
                )


def check_groups(declared: Json, file: str) -> None:
    for name, group in _groups(declared):
        if reason := _why_foreign(group):
            raise ValueError(f"{file} has an unknown scheme in {name!r}, for {group.get('targets')}: {reason}")


def _groups(config: Json) -> Iterator[tuple[str, Json]]:
    return ((name, mapping(group)) for name, group in mapping(config.get("config_groups")).items())


def _why_foreign(group: Json) -> str | None:
    def number(arguments: Json) -> str:
        return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"

    weights, inputs = mapping(group.get("weights")), mapping(group.get("input_activations"))
    if group.get("output_activations"):
        return "its outputs are quantized"
    if not weights:
        return None
    strategy = weights.get("strategy")
    foreign_strategies = {"float4": ("channel", "block"), "float8": ("block",)}.get(number(weights))
    if foreign_strategies is None or strategy in foreign_strategies:
        return f"its weights are {number(weights)}, scaled by {strategy}"
    if inputs and number(inputs) != number(weights):
        return f"its weights are {number(weights)} and its inputs {number(inputs)}"
    return None
