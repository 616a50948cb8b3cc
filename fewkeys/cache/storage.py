"""Named tensors that are appended to in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.layout import Layout
from ..ops.rows import place, put_


class Bounds(NamedTuple):
    """Each row's open document: its first slot, and the first free one. Both are (B, 1)."""

    start: Tensor
    stop: Tensor


def _takes_writes(tensor: Tensor) -> bool:
    frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return not (torch.is_grad_enabled() or tensor.requires_grad or frozen)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


class Store:
    """Tensors whose first dimension follows the batch. Those in `units` are (B, heads, entries, D) and grow.

    A store that is not `kept` serves one forward without a cache. One with a `capacity`, in slots, never moves a
    tensor, so that a compiled step can be replayed.
    """

    def __init__(self, capacity: int | None = None, kept: bool = True) -> None:
        self.capacity, self.kept = capacity, kept
        self.tensors: dict[str, Tensor] = {}
        self.units: dict[str, int] = {}  # slots per entry
        self._cleared: dict[str, Tensor] = {}  # a static store's tensors from before `clear`, for their addresses

    def set(self, name: str, value: Tensor) -> None:
        if self.capacity is not None and name in self.tensors and self.tensors[name].shape == value.shape:
            self.writable(name).copy_(value)
        elif self.kept:
            self._adopt(name, value.clone(memory_format=torch.contiguous_format))

    def append(self, name: str, values: Tensor, layout: Layout) -> Tensor:
        """Stores one entry per live token at its slot, and returns all entries."""
        if not layout.plain:
            return self.write(name, values, layout.slot, layout.live, layout.n_slots)
        return self.write_run(name, values, layout.n_slots - values.shape[2])

    def write_run(self, name: str, values: Tensor, first: int) -> Tensor:
        """Stores entries from position `first` on in every row, and returns the entries up to their end."""
        if not self.kept:
            return values
        entries = self.reserve(name, values, first + values.shape[2])[:, :, : first + values.shape[2]]
        entries[:, :, first:] = values
        return entries

    def write(self, name: str, values: Tensor, positions: Tensor, live: Tensor, length: int) -> Tensor:
        """Stores the live values at their positions, and returns the first `length` entries."""
        if not self.kept:
            return place(values, positions, live, length)
        storage = self.reserve(name, values, length)
        return put_(storage, torch.where(live, positions, storage.shape[2] - 1), values)[:, :, :length]

    def reserve(self, name: str, like: Tensor, length: int) -> Tensor:
        """Room for `length` entries and a spare last one, which takes the writes of padding."""
        old = self.tensors.get(name)
        if old is not None and old.shape[2] > length:
            return self.writable(name)
        size = length + length // 8 + 8 if self.capacity is None else self.capacity // self.units[name]
        if size < length:
            raise ValueError(
                f"The cache holds {size} entries but needs {length}. Build it with a larger max_cache_len."
            )
        # Zeros, because a masked entry is still multiplied by its weight of zero.
        storage = like.new_zeros(*like.shape[:2], size + 1, like.shape[3])
        if old is not None:
            storage[:, :, : old.shape[2] - 1] = old[:, :, :-1]
        return self._adopt(name, storage)

    def writable(self, name: str) -> Tensor:
        """The tensor, or a copy in its place where autograd may need the old values or forbids the write."""
        tensor = self.tensors[name]
        if torch.compiler.is_compiling():
            return tensor
        return tensor if _takes_writes(tensor) else self._adopt(name, tensor.clone())

    def clear(self) -> None:
        if self.capacity is not None:
            self._cleared.update(self.tensors)
        self.tensors.clear()

    def entries_in_use(self, name: str, slots: Tensor) -> Tensor:
        """How many of a growing tensor's entries each of its rows uses, given the rows' slots."""
        return slots // self.units[name]

    def in_use(self, slots: Tensor) -> dict[str, Tensor]:
        """Copies on the CPU, without spare capacity or what cropped tokens left in it."""
        copies = {}
        for name, tensor in self.tensors.items():
            if name in self.units:
                counts = self.entries_in_use(name, slots).cpu().view(-1, 1, 1, 1)
                length = int(counts.max())
                tensor = tensor[:, :, :length].cpu().masked_fill(torch.arange(length)[:, None] >= counts, 0)
            copies[name] = tensor.cpu().contiguous()
        return copies

    def restore(self, name: str, tensor: Tensor) -> None:
        """Takes back one of the tensors that `in_use` gave."""
        if name in self.units:
            self.write_run(name, tensor, 0)
        else:
            self.set(name, tensor)

    def select_rows(self, rows: Tensor, batch_size: int) -> None:
        for name, tensor in self.tensors.items():
            # MoSRAH keeps several rows, one per head, for each row of the batch.
            chosen = tensor.unflatten(0, (batch_size, -1))[rows.to(tensor.device)].flatten(0, 1)
            if self.capacity is not None and chosen.shape == tensor.shape:
                self.writable(name).copy_(chosen)
            else:
                self._adopt(name, chosen)

    def _adopt(self, name: str, tensor: Tensor) -> Tensor:
        if self.capacity is not None:
            old = self._cleared.pop(name, None)
            if old is not None and _takes_writes(old) and _form(old) == _form(tensor):
                tensor = old.copy_(tensor)
            torch._dynamo.mark_static_address(tensor)
        self.tensors[name] = tensor
        return tensor
