"""Keys and values of heads that see only a window, and perhaps their document's first tokens."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.layout import Layout
from ..ops.rows import place, put_, take
from .storage import Bounds, Store

_PARTS = ("keys", "values")


class Keys(NamedTuple):
    """What a forward may read. Slot s is at position s - offset, and `layout` counts in positions."""

    keys: Tensor
    values: Tensor
    layout: Layout
    offset: Tensor | None = None  # (B, 1)


class Window:
    """Holds every slot while they are few or history is being recorded, and otherwise a ring of `size` entries.

    The ring holds the open document: its sinks first, then token i at sinks + (i - sinks) % window.
    """

    def __init__(self, store: Store, window: int, sinks: int = 0) -> None:
        # A twin with the same tensors. Pointing back at the owner would keep a dropped cache until a collection.
        self.store = copy.copy(store)
        self.window, self.sinks, self.size = window, sinks, window + sinks
        self.recording = False
        store.units.update({f"window_{part}": 1 for part in _PARTS})

    @property
    def is_ring(self) -> bool:
        return "ring_keys" in self.store.tensors

    def extend(self, k: Tensor, v: Tensor, layout: Layout, ordered: bool = False) -> Keys:
        """Adds the new tokens. Unless `ordered`, a single query may get its window in any order."""
        store = self.store
        if not self.is_ring:
            seen = Keys(store.append("window_keys", k, layout), store.append("window_values", v, layout), layout)
            if not self._outgrown(layout.n_slots):
                return seen
            self._fold(seen, layout)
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
            values, offset = take(self.store.tensors["ring_values"], self._in_order(now)), now.stop - self.size
        else:
            values, offset = self.store.tensors["window_values"], now.stop.new_zeros(1, 1)
        return values, offset + torch.arange(values.shape[2], device=values.device)

    def start_recording(self, now: Bounds | None) -> None:
        self.recording = True
        if now is not None and self.is_ring:
            index, length = self._held_indices(now), max(int(now.stop.max()), 1)
            for part in _PARTS:
                held = take(self.store.tensors.pop(f"ring_{part}"), self._in_order(now))
                self.store.write(f"window_{part}", held, now.start + index, index >= 0, length)

    def stop_recording(self, now: Bounds | None) -> None:
        self.recording = False
        if now is not None and not self.is_ring and self._outgrown(n_slots := int(now.stop.max())):
            newest, held = Layout(now.stop > 0, *now, now, n_slots), self.store.tensors
            self._fold(Keys(held["window_keys"], held["window_values"], newest), newest)
            self._note_forgotten(newest)

    def check_crop(self, now: Bounds, then: Bounds) -> None:
        if (held_from := self.store.tensors.get("held_from")) is None:
            return
        needed_from = torch.maximum(then.stop - self.window + 1, then.start + self.sinks)
        sinks_held = then.start == now.start
        if not ((then.start >= held_from) | (sinks_held & (needed_from >= held_from)) | (then.stop == 0)).all():
            raise ValueError(
                f"This crop needs keys that a window of {self.window} has forgotten. "
                "Call cache.activate_past_recording() before adding the tokens that you may want to drop."
            )

    def crop(self, then: Bounds) -> None:
        if "held_from" in self.store.tensors:
            self.store.set("held_from", self.store.tensors["held_from"] * (then.stop > 0))

    def _outgrown(self, n_slots: int) -> bool:
        return not self.recording and self.store.kept and (self.store.capacity or n_slots) > self.size

    def _fold(self, seen: Keys, layout: Layout) -> None:
        del self.store.tensors["window_keys"], self.store.tensors["window_values"]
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
        def plan() -> tuple[Tensor, Layout]:
            filled = (layout.index + 1).clamp(max=self.size)
            position = torch.where(layout.live, self._ring_position(layout.index), self.size)
            return position, layout.reframed(torch.zeros_like(filled), filled, self.size)

        position, frame = layout.once(("ring step", self.window, self.sinks), plan)
        keys, values = (
            put_(self.store.writable(f"ring_{part}"), position, new) for part, new in (("keys", k), ("values", v))
        )
        return Keys(keys[:, :, :-1], values[:, :, :-1], frame)

    def _unrolled(self, k: Tensor, v: Tensor, layout: Layout) -> Keys:
        def plan() -> tuple[Tensor, Layout, Tensor]:
            offset = layout.past_stop - self.size
            frame = layout.reframed(
                (layout.start - offset).clamp(min=0), layout.stop - offset, self.size + layout.n_new
            )
            return self._in_order(Bounds(layout.past_start, layout.past_stop)), frame, offset

        order, frame, offset = layout.once(("ring unrolled", self.window, self.sinks), plan)
        if not layout.plain:
            k, v = (place(new, layout.slot - layout.past_stop, layout.live, layout.n_new) for new in (k, v))
        held = self.store.tensors
        keys, values = (
            torch.cat([take(held["ring_keys"], order), k], 2),
            torch.cat([take(held["ring_values"], order), v], 2),
        )
        return Keys(keys, values, frame, offset)

    def _fill_ring(self, seen: Keys, layout: Layout) -> None:
        places = torch.arange(self.size + 1, device=seen.keys.device)  # the last is the spare entry
        start, stop = seen.layout.start[:, -1:], seen.layout.stop[:, -1:]
        newest = stop - 1 - (layout.index[:, -1:] - places) % self.window
        source = torch.where(places < self.sinks, start + places, newest).clamp(0, seen.keys.shape[2] - 1)[:, None]
        self.store.set("ring_keys", take(seen.keys, source))
        self.store.set("ring_values", take(seen.values, source))

    def _note_forgotten(self, layout: Layout) -> None:
        def first_held() -> Tensor:
            start, stop = layout.start[:, -1:], layout.stop[:, -1:]
            return torch.where(stop - start > self.size, stop - self.window, start)

        held_from = layout.once(("held from", self.window, self.sinks), first_held)
        if "held_from" in self.store.tensors:
            self.store.writable("held_from").clamp_(min=held_from)
        else:
            self.store.set("held_from", held_from.expand(len(self.store.tensors["ring_keys"]), 1))
