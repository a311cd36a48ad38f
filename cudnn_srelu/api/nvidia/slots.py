"""NVIDIA's protocol for a deterministic grouped backward pass: partial sums in slots, which the caller adds up.

Our sums are complete when the call ends, so each goes into one slot, and the other slots are zeroed.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_srelu.api.nvidia.rules import check_hints
from cudnn_srelu.dispatch.arguments import check_tensor
from cudnn_srelu.dispatch.streams import switched_to
from cudnn_srelu.errors import refuse
from cudnn_srelu.formats import ceil_div, round_up

_SLOT_ROWS = 128  # of dbias, for either height of NVIDIA's tile


class Slots:
    _tile: tuple[int, int]
    _cluster: tuple[int, int] | None
    _uses_slots: bool

    @staticmethod
    def dprob_workspace_shape(
        valid_m: int,
        n: int,
        mma_tiler_mn: tuple[int, int] = (256, 256),
        cluster_shape_mn: tuple[int, int] | None = None,
    ) -> tuple[int, int, int]:
        """Return the shape of dprob's workspace, which is fp32."""
        check_hints(mma_tiler_mn, cluster_shape_mn)
        return valid_m, round_up(ceil_div(n, mma_tiler_mn[1]), cluster_shape_mn[1] if cluster_shape_mn else 1), 1

    @staticmethod
    def dbias_workspace_shape(valid_m: int, n: int, mma_tiler_mn: tuple[int, int] = (256, 256)) -> tuple[int, int, int]:
        """Return the shape of dbias's workspace, which is bf16."""
        return ceil_div(valid_m, _SLOT_ROWS), n, 1

    @staticmethod
    def reduce_dprob_workspace(
        dprob_workspace: Tensor | None, dprob_tensor: Tensor | None = None, current_stream: Any = None
    ) -> Tensor | None:
        """Return dprob, added to `dprob_tensor` if that is given."""
        if dprob_workspace is None:
            return dprob_tensor
        with _on_stream(dprob_workspace, current_stream):
            return _added(dprob_workspace.sum(dim=1, keepdim=True), dprob_tensor)

    @staticmethod
    def reduce_dbias_workspace(
        dbias_workspace: Tensor | None,
        padded_offsets: Tensor,
        dbias_tensor: Tensor | None = None,
        mma_tiler_mn: tuple[int, int] = (256, 256),
        current_stream: Any = None,
    ) -> Tensor | None:
        """Return dbias, added to `dbias_tensor` if that is given.

        There is a slot for every 128th row. An expert that has rows, but none of those, gets NaN.
        """
        if dbias_workspace is None:
            return dbias_tensor
        with _on_stream(dbias_workspace, current_stream):
            rows, slots = _bounds(padded_offsets, len(dbias_workspace) * _SLOT_ROWS)
            sums = torch.segment_reduce(dbias_workspace.float(), "sum", offsets=slots, unsafe=True)
            sums.masked_fill_(((rows.diff() > 0) & (slots.diff() == 0))[:, None, None], torch.nan)
            return _added(sums.to(dbias_workspace.dtype), dbias_tensor)

    def _check_slots(self, tensors: Mapping[str, Any], dprob: Any, dbias: Any, pattern: str) -> None:
        if not self._uses_slots:
            for role, workspace in (("dprob", dprob), ("dbias", dbias)):
                if workspace is not None:
                    raise ValueError(f"{pattern.format(role)} was given, but only deterministic=True takes one")
            return
        c = tensors["saved_c"]
        if not isinstance(c, Tensor) or c.ndim != 3:
            return  # the call itself refuses that
        m, n, _ = c.shape
        wanted = [("dprob", dprob, self.dprob_workspace_shape(m, n, self._tile, self._cluster), torch.float32)]
        if tensors["dbias"] is not None:
            wanted.append(("dbias", dbias, self.dbias_workspace_shape(m, n), torch.bfloat16))
        for role, workspace, shape, dtype in wanted:
            check_tensor(name := pattern.format(role), workspace)
            if (workspace.shape, workspace.dtype, workspace.device) != (shape, dtype, c.device):
                found = f"{tuple(workspace.shape)} in {workspace.dtype} on {workspace.device}"
                refuse(name, found, f"{shape} in {dtype} on {c.device}")

    @contextlib.contextmanager
    def _into_slots(self, tensors: dict[str, Any], dprob: Any, dbias: Any, stream: Any) -> Iterator[None]:
        """Replaces the sums among `tensors` for the call inside the block, and then fills the slots from them."""
        with _on_stream(tensors["saved_c"], stream):
            tensors |= {
                role: torch.empty_like(tensors[role])
                for role in ("dprob", "dbias")
                if isinstance(tensors[role], Tensor)
            }
            yield
            dprob.zero_()[:, :1] = tensors["dprob"]
            if tensors["dbias"] is not None:
                _, slots = _bounds(tensors["group_rows"], len(dbias) * _SLOT_ROWS)
                slot = torch.arange(len(dbias), device=dbias.device)
                experts = torch.searchsorted(slots, slot, right=True) - 1  # one past the last, for the rows of none
                sums = pad(tensors["dbias"], (0, 0, 0, 0, 0, 1))[experts]
                dbias.copy_(sums.where((slots[experts] == slot)[:, None, None], 0))


def _bounds(offsets: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """Returns where each expert begins and the last one ends, in rows and in slots."""
    rows = pad(offsets.long().clamp(0, m), (1, 0)).cummax(dim=0).values
    return rows, (rows + _SLOT_ROWS - 1) // _SLOT_ROWS


def _added(sums: Tensor, target: Tensor | None) -> Tensor:
    return sums if target is None else target.add_(sums)


def _on_stream(tensor: Any, stream: Any) -> contextlib.AbstractContextManager[None]:
    is_on_gpu = isinstance(tensor, Tensor) and tensor.is_cuda
    return switched_to(tensor.device, stream) if is_on_gpu else contextlib.nullcontext()
