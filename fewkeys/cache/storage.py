"""The tensors that a cache holds, written in place. The first dimension of each follows the batch."""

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


def select_rows(tensor: Tensor, rows: Tensor, batch_size: int) -> Tensor:
    """MoSRAH keeps several rows, one per head, for each row of the batch."""
    return tensor.unflatten(0, (batch_size, -1))[rows.to(tensor.device)].flatten(0, 1)


class State:
    """A tensor of constant size, such as a running sum.

    With a `capacity`, in slots, it never moves, so that a compiled step can be replayed. One that is not `kept` serves
    a forward without a cache.
    """

    def __init__(self, capacity: int | None, kept: bool) -> None:
        self.capacity, self.kept = capacity, kept
        self.value: Tensor | None = None
        self._cleared: Tensor | None = None  # a static tensor from before `clear`, for its address

    @property
    def tensor(self) -> Tensor:
        assert self.value is not None
        return self.value

    def set(self, value: Tensor) -> None:
        if self.capacity is not None and self.value is not None and self.value.shape == value.shape:
            self.writable().copy_(value)
        elif self.kept:
            self._adopt(value.clone(memory_format=torch.contiguous_format))

    def replace(self, value: Tensor) -> None:
        """`set` without a copy, on a growing cache, for a state that is never written in place."""
        self.value = value

    def writable(self) -> Tensor:
        """The tensor, or a copy in its place where autograd may need the old values or forbids the write."""
        tensor = self.tensor
        return tensor if torch.compiler.is_compiling() or _takes_writes(tensor) else self._adopt(tensor.clone())

    def pop(self) -> Tensor:
        tensor, self.value = self.tensor, None
        return tensor

    def clear(self) -> None:
        if self.capacity is not None and self.value is not None:
            self._cleared = self.value
        self.value = None

    def select_rows(self, rows: Tensor, batch_size: int) -> None:
        chosen = select_rows(self.tensor, rows, batch_size)
        if self.capacity is not None and chosen.shape == self.tensor.shape:
            self.writable().copy_(chosen)
        else:
            self._adopt(chosen)

    def restore(self, tensor: Tensor) -> None:
        """Takes back what `Store.in_use` gave."""
        self.set(tensor)

    def _adopt(self, tensor: Tensor) -> Tensor:
        if self.capacity is not None:
            old, self._cleared = self._cleared, None
            if old is not None and _takes_writes(old) and _form(old) == _form(tensor):
                tensor = old.copy_(tensor)
            torch._dynamo.mark_static_address(tensor)
        self.value = tensor
        return tensor


class Buffer(State):
    """A tensor (B, heads, entries, D) that grows by one entry for every `unit` slots."""

    def __init__(self, capacity: int | None, kept: bool, unit: int = 1) -> None:
        super().__init__(capacity, kept)
        self.unit, self.expected = unit, 0
        self.is_saved = True

    def append(self, values: Tensor, layout: Layout) -> Tensor:
        """Stores one entry per live token at its slot, and returns all entries."""
        if layout.plain:
            return self.write_from(layout.n_slots - values.shape[2], values)
        if not (layout.all_live and self.kept):
            return self.write(values, layout.slot, layout.live, layout.n_slots)
        storage = self.reserve(values, layout.n_slots)
        if values.is_cpu:
            put_(storage, layout.slot, values)
        else:  # the cheapest launch
            index = layout.once(values.shape, lambda: layout.slot[:, None, :, None].expand_as(values))
            storage.scatter_(2, index, values)
        return storage.narrow(2, 0, layout.n_slots)

    def write_from(self, first: int, values: Tensor) -> Tensor:
        """Stores entries from position `first` on in every row, and returns the entries up to their end."""
        if not self.kept:
            return values
        count = values.shape[2]
        storage = self.reserve(values, first + count)
        storage.narrow(2, first, count).copy_(values)
        return storage.narrow(2, 0, first + count)

    def write(self, values: Tensor, positions: Tensor, live: Tensor, length: int) -> Tensor:
        """Stores the live values at their positions, and returns the first `length` entries."""
        if not self.kept:
            return place(values, positions, live, length)
        storage = self.reserve(values, length)
        return put_(storage, torch.where(live, positions, storage.shape[2] - 1), values)[:, :, :length]

    def reserve(self, like: Tensor, length: int) -> Tensor:
        """Room for `length` entries and a spare last one, which takes the writes of padding."""
        old = self.value
        if old is not None and old.shape[2] > length:
            return self.writable()
        roomy = self.expected if length <= self.expected else length + length // 8 + 8
        size = roomy if self.capacity is None else self.capacity // self.unit
        if size < length:
            raise ValueError(
                f"The cache holds {size} entries but needs {length}. Build it with a larger max_cache_len."
            )
        # Zeros, because a masked entry is still multiplied by its weight of zero.
        storage = like.new_zeros(*like.shape[:2], size + 1, like.shape[3])
        if old is not None:
            storage[:, :, : old.shape[2] - 1] = old[:, :, :-1]
        return self._adopt(storage)

    def restore(self, tensor: Tensor) -> None:
        self.write_from(0, tensor)


class Store:
    """The states and buffers of one layer, by the names that they have in a saved file."""

    def __init__(self, capacity: int | None = None, kept: bool = True) -> None:
        self.capacity, self.kept = capacity, kept
        self.parts: dict[str, State] = {}

    def add_state(self, name: str) -> State:
        self.parts[name] = state = State(self.capacity, self.kept)
        return state

    def add_buffer(self, name: str, unit: int = 1) -> Buffer:
        self.parts[name] = buffer = Buffer(self.capacity, self.kept, unit)
        return buffer

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part.value for name, part in self.parts.items() if part.value is not None}

    def entries_in_use(self, buffer: Buffer, slots: Tensor) -> Tensor:
        """How many of a buffer's entries each of its rows uses, given the rows' slots."""
        return slots // buffer.unit

    def in_use(self, slots: Tensor) -> dict[str, Tensor]:
        """Copies on the CPU, without spare capacity or what cropped tokens left in it."""
        copies = {}
        for name, tensor in self.tensors.items():
            if isinstance(part := self.parts[name], Buffer):
                if not part.is_saved:
                    continue
                counts = self.entries_in_use(part, slots).cpu().view(-1, 1, 1, 1)
                length = int(counts.max())
                tensor = tensor[:, :, :length].cpu().masked_fill(torch.arange(length)[:, None] >= counts, 0)
            copies[name] = tensor.cpu().contiguous()
        return copies

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Takes back what `in_use` or `snapshot` gave."""
        for name, tensor in tensors.items():
            self.parts[name].restore(tensor)

    def select_rows(self, rows: Tensor, batch_size: int) -> None:
        for name in self.tensors:
            self.parts[name].select_rows(rows, batch_size)

    def clear(self) -> None:
        for part in self.parts.values():
            part.clear()
