"""What a cache knows about the tokens that it has seen."""

import torch
from torch import Tensor

from ..ops.layout import Layout, assign_slots
from .storage import Bounds, Store

_FULL = "The static cache is full"


class TokenRecord(Store):
    """Each row's bounds after every column of input, so that a crop can return to any of them."""

    def __init__(self, alignment: int, capacity: int | None) -> None:
        super().__init__(capacity)
        self.alignment = alignment
        self.units["history"] = 1
        self._seen: int | None = 0  # None once steps may be replayed without Python

    @property
    def is_empty(self) -> bool:
        return "seen" not in self.tensors  # by name: a graph that looks at the whole dict depends on its order

    @property
    def seen(self) -> int:
        """Columns of input so far, padding included."""
        if self.is_empty:
            return 0
        return int(self.tensors["seen"][0]) if self._seen is None else self._seen

    @property
    def bounds(self) -> Bounds | None:
        return None if self.is_empty else Bounds(*self.tensors["bounds"].clone().split(1, 1))

    @property
    def live(self) -> Tensor:
        """(B, seen): the mask that the tokens were read with."""
        stops = self.tensors["history"][:, 0, : self.seen, 1]
        return stops.diff(prepend=stops.new_zeros(len(stops), 1)) > 0

    def is_fixed_step(self, length: int) -> bool:
        """Whether a forward of this length has fixed shapes, and needs nothing from the device."""
        return self.capacity is not None and length == 1 and not self.is_empty

    def advance(self, mask: Tensor, length: int, starts: Tensor | None) -> Layout:
        """Lays out and records `length` new columns. `mask` covers them, and perhaps the earlier ones too."""
        live = mask[:, -length:]
        past = self.bounds or Bounds(*live.new_zeros(2, len(live), 1, dtype=torch.long))
        start, stop = assign_slots(live, starts, *past, self.alignment)
        replayable = torch.compiler.is_compiling() or (live.is_cuda and torch.cuda.is_current_stream_capturing())
        if self.capacity is not None and self.is_fixed_step(length):
            if replayable:
                self._seen = None
            else:
                self.check_room(self.seen + 1)
            # Only the device knows whether it is so after a replay, or after documents left gaps.
            torch._assert_async(((stop <= self.capacity) & (self.tensors["seen"] < self.capacity)).all(), _FULL)
            layout, columns = Layout(live, start, stop, past, self.capacity), self.capacity
        else:
            self.check_history(mask[:, :-length])
            layout, columns = Layout.measured(live, start, stop, past), self.seen + length
            self.check_room(max(columns, layout.n_slots))
        seen = self.tensors.get("seen", past.stop)
        bounds = torch.stack([start, stop], 2)
        positions = seen + torch.arange(length, device=live.device)
        self.write("history", bounds[:, None].int(), positions, torch.ones_like(live), columns)
        self.set("bounds", bounds[:, -1])
        self.set("seen", seen + length)
        if self._seen is not None:
            self._seen += length
        return layout

    def bounds_after(self, columns: int) -> Bounds:
        return Bounds(*self.tensors["history"][:, 0, columns - 1].long().split(1, 1))

    def crop(self, columns: int) -> None:
        self.set("bounds", torch.cat(self.bounds_after(columns), 1))
        self.set("seen", torch.full_like(self.tensors["seen"], columns))
        self._seen = None if self._seen is None else columns

    def clear(self) -> None:
        super().clear()
        self._seen = None if self._seen is None else 0

    def entries_in_use(self, name: str, slots: Tensor) -> Tensor:
        return self.tensors["seen"]

    def restore(self, name: str, tensor: Tensor) -> None:
        super().restore(name, tensor)
        if name == "seen":
            self._seen = int(tensor[0])

    def check_room_for(self, n_tokens: int) -> None:
        """For that many more tokens of the open documents, which gaps may have pushed past the columns."""
        if self.capacity is not None:
            bounds = self.bounds
            self.check_room(max(self.seen, 0 if bounds is None else int(bounds.stop.max())) + n_tokens)

    def check_room(self, needed: int) -> None:
        if self.capacity is not None and needed > self.capacity:
            raise ValueError(f"{_FULL}: it holds {self.capacity} tokens and needs {needed}. Raise max_cache_len.")

    def check_history(self, mask: Tensor) -> None:
        if not mask.shape[1]:
            return
        if mask.shape[1] != self.seen:
            raise ValueError(
                f"attention_mask covers {mask.shape[1]} earlier tokens, but the cache has seen {self.seen}. "
                "Pass a mask over the cached tokens followed by the new ones."
            )
        live = self.live
        if not torch.equal(live, mask.to(live)):
            raise ValueError(
                "attention_mask differs from the mask that the cached tokens were read with, and a cache cannot hide "
                "or reveal them afterwards. Keep that part of the mask, or crop the cache."
            )
