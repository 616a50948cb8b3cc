"""Keys and values of heads that see only a window, and perhaps their document's first tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.layout import Layout
from ..ops.rows import place, put_, take
from .storage import Bounds, Store


class Keys(NamedTuple):
    """The keys and values (B, Hkv, N, D) that a forward may read.

    Slot s is at position s - offset, and `layout` counts in positions.
    """

    keys: Tensor
    values: Tensor
    layout: Layout
    offset: Tensor | None = None  # (B, 1)


class Window:
    """Holds every slot while they are few or history is being recorded, and otherwise a ring buffer of `size` entries.

    The ring holds the open document: its sinks first, then token i at sinks + (i - sinks) % window.
    """

    def __init__(self, store: Store, window: int, sinks: int = 0) -> None:
        self.window, self.sinks, self.size = window, sinks, window + sinks
        self.recording = False
        self.by_slot = store.add_buffer("window_keys"), store.add_buffer("window_values")
        self.rings = store.add_state("ring_keys"), store.add_state("ring_values")
        self.held_from = store.add_state("held_from")  # (B, 1): sinks aside, the slots before it are forgotten

    @property
    def is_ring(self) -> bool:
        return self.rings[0].value is not None

    def extend(self, k: Tensor, v: Tensor, layout: Layout, ordered: bool = False) -> Keys:
        """Adds the new tokens. Unless `ordered`, a single query may get its window in any order."""
        if not self.is_ring:
            seen = Keys(self.by_slot[0].append(k, layout), self.by_slot[1].append(v, layout), layout)
            if not self._outgrown(layout.n_slots):
                return seen
            self._become_ring(seen, layout)
        elif k.shape[2] == 1 and not ordered:
            seen = self._step(k, v, layout)
        else:
            seen = self._unrolled(k, v, layout)
            if k.shape[2] == 1:
                self._step(k, v, layout)
            else:
                self._fill_ring(seen, layout)
        self._note_forgotten(layout)
        return seen

    def held_values(self, now: Bounds) -> tuple[Tensor, Tensor]:
        """The values in order, and their slots (B or 1, n). Slots are right for all that a crop may drop."""
        if self.is_ring:
            values, offset = take(self.rings[1].tensor, self._in_order(now)), now.stop - self.size
        else:
            values, offset = self.by_slot[1].tensor, now.stop.new_zeros(1, 1)
        return values, offset + torch.arange(values.shape[2], device=values.device)

    def set_recording(self, recording: bool, now: Bounds | None) -> None:
        """Unrolls the ring, or goes back to one."""
        self.recording = recording
        if now is None:
            return
        n_slots = max(int(now.stop.max()), 1)
        if recording and self.is_ring:
            index = self._held_indices(now)
            for buffer, ring in zip(self.by_slot, self.rings, strict=True):
                buffer.write(take(ring.pop(), self._in_order(now)), now.start + index, index >= 0, n_slots)
        elif self.by_slot[0].value is not None and self._outgrown(n_slots):
            newest = Layout(now.stop > 0, *now, now, n_slots)
            self._become_ring(Keys(self.by_slot[0].tensor, self.by_slot[1].tensor, newest), newest)
            self._note_forgotten(newest)

    def can_crop(self, now: Bounds, then: Bounds) -> bool:
        if (held_from := self.held_from.value) is None:
            return True
        needed_from = torch.maximum(then.stop - self.window + 1, then.start + self.sinks)
        sinks_held = then.start == now.start
        return bool(((then.start >= held_from) | (sinks_held & (needed_from >= held_from)) | (then.stop == 0)).all())

    def crop(self, then: Bounds) -> None:
        if self.held_from.value is not None:
            self.held_from.set(self.held_from.value * (then.stop > 0))

    def _outgrown(self, n_slots: int) -> bool:
        return not self.recording and self.held_from.kept and (self.held_from.capacity or n_slots) > self.size

    def _become_ring(self, seen: Keys, layout: Layout) -> None:
        for buffer in self.by_slot:
            buffer.pop()
        self._fill_ring(seen, layout)

    def _ring_position(self, index: Tensor) -> Tensor:
        return torch.where(index < self.sinks, index, self.sinks + (index - self.sinks) % self.window)

    def _held_indices(self, now: Bounds) -> Tensor:
        """(B, size): the document indices in the ring, oldest first; negative while it is not full."""
        length, places = now.stop - now.start, torch.arange(self.size, device=now.stop.device)
        return torch.where((length > self.size) & (places < self.sinks), places, length - self.size + places)

    def _in_order(self, now: Bounds) -> Tensor:
        return self._ring_position(self._held_indices(now).clamp(min=0))[:, None]

    def _step(self, k: Tensor, v: Tensor, layout: Layout) -> Keys:
        """Writes one token into the ring, and returns the ring as it lies."""

        def plan() -> tuple[Tensor, Layout]:
            if layout.plain and layout.n_slots > self.size:  # the host knows the place, and that the ring is full
                entry = self.sinks + (layout.n_slots - 1 - self.sinks) % self.window
                frame = layout.reframed(layout.start, torch.full_like(layout.stop, self.size), self.size)
                frame.plain = True
                return torch.full_like(layout.stop, entry), frame
            filled = (layout.index + 1).clamp(max=self.size)
            position = torch.where(layout.live, self._ring_position(layout.index), self.size)
            return position, layout.reframed(torch.zeros_like(filled), filled, self.size)

        position, frame = layout.once(("ring step", self.window, self.sinks), plan)
        keys, values = put_(self.rings[0].writable(), position, k), put_(self.rings[1].writable(), position, v)
        return Keys(keys[:, :, :-1], values[:, :, :-1], frame)

    def _unrolled(self, k: Tensor, v: Tensor, layout: Layout) -> Keys:
        """A copy of the ring in order, followed by the new tokens."""

        def plan() -> tuple[Tensor, Layout, Tensor]:
            offset = layout.past_stop - self.size
            frame = layout.reframed(
                (layout.start - offset).clamp(min=0), layout.stop - offset, self.size + layout.n_new
            )
            return self._in_order(Bounds(layout.past_start, layout.past_stop)), frame, offset

        order, frame, offset = layout.once(("ring unrolled", self.window, self.sinks), plan)
        if not layout.plain:
            k, v = (place(new, layout.slot - layout.past_stop, layout.live, layout.n_new) for new in (k, v))
        keys, values = (take(ring.tensor, order) for ring in self.rings)
        return Keys(torch.cat([keys, k], 2), torch.cat([values, v], 2), frame, offset)

    def _fill_ring(self, seen: Keys, layout: Layout) -> None:
        places = torch.arange(self.size + 1, device=seen.keys.device)  # the last is the spare entry
        start, stop = seen.layout.start[:, -1:], seen.layout.stop[:, -1:]
        newest = stop - 1 - (layout.index[:, -1:] - places) % self.window
        source = torch.where(places < self.sinks, start + places, newest).clamp(0, seen.keys.shape[2] - 1)[:, None]
        self.rings[0].set(take(seen.keys, source))
        self.rings[1].set(take(seen.values, source))

    def _note_forgotten(self, layout: Layout) -> None:
        def first_held() -> Tensor:
            start, stop = layout.start[:, -1:], layout.stop[:, -1:]
            return torch.where(stop - start > self.size, stop - self.window, start)

        held_from = layout.once(("held from", self.window, self.sinks), first_held)
        if self.held_from.value is None:
            self.held_from.set(held_from.expand(len(self.rings[0].tensor), 1))
        else:
            self.held_from.writable().clamp_(min=held_from)
