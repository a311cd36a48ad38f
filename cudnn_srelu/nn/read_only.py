"""What a packed layer shows as its `weight`, to code that was written for `torch.nn.Linear`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from cudnn_srelu import compat


def refuse_write() -> NoReturn:
    raise ValueError(
        "the layer's weight is packed and cannot be written; from_weights builds another layer, "
        "and model.dequantize() makes the layers ordinary ones"
    )


class ReadOnlyWeight(torch.Tensor):
    """Has a shape, a dtype and a device, and no memory. Each operation that reads it computes the values anew.

    Writes are refused, through its views too, since they would only change a temporary.
    """

    compute: Callable[[], torch.Tensor]

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]  # switched off

    def __new__(cls, compute: Callable[[], torch.Tensor], like: torch.Tensor, device: torch.device) -> "ReadOnlyWeight":
        """`like` is the values' counterpart on the meta device."""
        with torch.inference_mode(False):  # an inference tensor cannot be the view of an ordinary one
            weight = compat.without_memory(cls, like, device)
        weight.compute = compute
        return weight

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        refuse_write()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if compat.writes_to(cls, op, args, kwargs):
            refuse_write()

        def run(convert: Callable[["ReadOnlyWeight"], torch.Tensor] = lambda each: each.compute()) -> Any:
            positional, named = compat.map_instances(cls, convert, (args, kwargs))
            return op(*positional, **named)

        # In inference mode `to`, `reshape` and their like arrive whole, and only their parts say if they copy.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not op.is_view:
            return run()
        views = run(lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta"))
        if isinstance(views, torch.Tensor):
            return cls(run, views, args[0].device)
        return [cls(lambda i=i: run()[i], view, args[0].device) for i, view in enumerate(views)]  # type: ignore[misc]
