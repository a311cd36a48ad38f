"""Poisoned tensors in every layout, and reading them back."""

import torch
from torch.overrides import TorchFunctionMode

from oracle.number_formats import CODES, E2M1, ceil_div

POISON = 0xFF  # a NaN in every format that has one
GUARD = 512  # bytes on each side


def poisoned(shape, strides, dtype, device, offset=0):
    """A tensor of NaN, with more poison in its gaps and around it. Strides and `offset` count elements."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.full((2 * GUARD + (offset + span) * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
    return memory.view(dtype).as_strided(shape, strides, GUARD // dtype.itemsize + offset)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])


def memory_of(tensor):
    """A copy of every byte of the allocation that `tensor` lies in."""
    return torch.zeros(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).to("cpu", copy=True)


def spell_runs(indices, limit=12):
    runs = []
    for index in indices.unique().tolist():
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:limit])
    return shown + (f" and {len(runs) - limit} more runs to {runs[-1][1]}" if len(runs) > limit else "")


def assert_guards_intact(name, tensor):
    memory, own = memory_of(tensor), bits(tensor)
    memory.view(own.dtype).as_strided(own.shape, own.stride(), own.storage_offset()).bitwise_or_(
        torch.tensor(-1).to(own.dtype)
    )
    hits = (memory != POISON).nonzero().flatten() - own.storage_offset() * own.element_size()
    assert not len(hits), (
        f"{name} {tuple(own.shape)}, strides {own.stride()}: {len(hits)} bytes outside it were written, "
        f"at {spell_runs(hits)} from its start"
    )


class PoisonedAllocations(TorchFunctionMode):
    """Poisons what the code under test allocates for itself, outputs and workspaces, and guards the end of each."""

    def __init__(self):
        super().__init__()
        self.guards = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" not in getattr(func, "__name__", "") or result.is_meta or not result.numel():
            return result
        size = result.untyped_storage().nbytes()
        memory = torch.full((size + GUARD,), POISON, dtype=torch.uint8, device=result.device)
        self.guards.append((f"{result.dtype} {tuple(result.shape)}", memory[size:]))
        return memory.view(result.dtype).as_strided(result.shape, result.stride())

    def __exit__(self, *failure):
        super().__exit__(*failure)
        overrun = [name for name, guard in self.guards if (guard != POISON).any()]
        assert not overrun, f"the call wrote past the end of its own {overrun}"


VIEWS = ("compact", "padded", "offset", "interleaved")


def poisoned_matrix(rows, columns, batch, dtype, device, column_major=False, view="compact"):
    """`(rows, columns, L)`. "padded" is aligned with gaps, "offset" unaligned; "interleaved" has L in the middle."""
    fast, slow = (rows, columns) if column_major else (columns, rows)
    pitch = {"padded": ceil_div(fast, 32) * 32 + 32, "offset": fast + 3}.get(view, fast)
    batch_stride = pitch * (slow if view == "compact" else slow + 2)
    if view == "interleaved":
        pitch, batch_stride = fast * batch, fast
    strides = (1, pitch, batch_stride) if column_major else (pitch, 1, batch_stride)
    return poisoned((rows, columns, batch), strides, dtype, device, offset=int(view == "offset"))


def matrix(stored, device, column_major=False, view="compact"):
    """`(L, rows, columns)` of any dtype, as the API's `(rows, columns, L)` amid poison."""
    batch, rows, columns = stored.shape
    result = poisoned_matrix(rows, columns, batch, stored.dtype, device, column_major, view)
    bits(result).copy_(bits(stored).permute(1, 2, 0))
    return result


SCALE_LAYOUTS = ("swizzled", "unpermuted", "offset", "six_axes_over_rows", "rows", "rows_padded")


def poisoned_scales(rows, blocks, batch, dtype, device, layout="swizzled"):
    if layout in ("rows", "rows_padded"):
        pitch = blocks if layout == "rows" else ceil_div(blocks, 16) * 16
        return poisoned((rows, pitch, batch), (pitch, 1, rows * pitch), dtype, device)
    row_tiles, block_tiles = ceil_div(rows, 128), ceil_div(blocks, 4)
    pitch, size = 4 * block_tiles, 512 * row_tiles * block_tiles
    strides = (16, 4, 512 * block_tiles, 1, 512, size)
    if layout == "six_axes_over_rows":
        strides = (pitch, 32 * pitch, 128 * pitch, 1, 4, size)
    scales = poisoned((32, 4, row_tiles, 4, block_tiles, batch), strides, dtype, device, int(layout == "offset"))
    return scales.permute(5, 2, 4, 0, 1, 3) if layout == "unpermuted" else scales


def scale_index(scales, batch, rows, blocks):
    """Where each `(l, row, block)` lies in a scale tensor of any layout."""
    l, r, b = torch.meshgrid(torch.arange(batch), torch.arange(rows), torch.arange(blocks), indexing="ij")
    if scales.ndim == 3:
        return r, b, l
    if scales.shape[:5] == (32, 4, ceil_div(rows, 128), 4, ceil_div(blocks, 4)):
        return r % 32, r // 32 % 4, r // 128, b % 4, b // 4, l
    return l, r // 128, b // 4, r % 32, r // 32 % 4, b % 4


def decode(tensor):
    tensor = tensor.detach()
    return CODES[tensor.dtype][bits(tensor).cpu().long()] if tensor.dtype in CODES else tensor.cpu().double()


def read(tensor):
    """The values of a `(rows, columns, L)` tensor. FP4 is taken to be packed along its columns."""
    if tensor.dtype in (E2M1, torch.uint8):
        packed = bits(tensor).cpu().long().permute(2, 0, 1)
        return CODES[E2M1][torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)]
    return decode(tensor).permute(2, 0, 1)


def read_scales(scales, batch, rows, blocks):
    return decode(scales)[scale_index(scales, batch, rows, blocks)]


def joined_scales(scales, ends):
    """Column-wise scales as one six-axis array, from one in which each expert's own follow the last expert's."""
    _, _, panels, _, atoms, _ = scales.shape
    memory = bits(scales).permute(5, 2, 4, 0, 1, 3).reshape(-1, 32, 4, 4)
    experts = memory.tensor_split([panels * ceil_div(end, 128) for end in ends])
    joined = torch.cat([own.unflatten(0, (panels, len(own) // panels)) for own in experts], dim=1)
    assert joined.shape[1] == atoms
    return joined[None].permute(3, 4, 1, 5, 2, 0).view(scales.dtype)


def spread(scales, block, columns):
    return scales.repeat_interleave(block, dim=-1)[..., :columns]


def dequantized(data, scales, block):
    """The values of k-major data and its scales."""
    values = read(data)
    batch, rows, columns = values.shape
    return values * spread(read_scales(scales, batch, rows, ceil_div(columns, block)), block, columns)
