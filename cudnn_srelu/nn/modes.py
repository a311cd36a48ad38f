"""The attributes by which a user says how a module runs."""

from typing import Any

import torch

from cudnn_srelu.errors import check_choice
from cudnn_srelu.problem.layer import LayerOptions

MODES = ("quantize_activations", "allow_fp8", "tanh_clamp_scale")


class WithModes(torch.nn.Module):
    """It keeps `_options` in step with its modes, so that a call has nothing to gather."""

    # These also stand in for what a module that an earlier release pickled lacks.
    quantize_activations = allow_fp8 = False
    tanh_clamp_scale: float | None = None
    _options = LayerOptions()

    def _activation(self, tanh_clamp_scale: Any) -> tuple[str, dict[str, float]]:
        """Returns the activation that follows its first GEMM, and that activation's scalars."""
        return "none", {}

    def _options_with(self, **changed: Any) -> LayerOptions:
        modes = {name: getattr(self, name) for name in MODES} | changed
        activation, scalars = self._activation(modes.pop("tanh_clamp_scale"))
        return LayerOptions(activation, tuple(scalars.values()), **{name: bool(on) for name, on in modes.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in MODES:
            if name != "tanh_clamp_scale":
                check_choice(name, value, (False, True))
            vars(self)["_options"] = self._options_with(**{name: value})
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_options"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self)["_options"] = self._options_with()
