"""What a cache knows about the tokens that it has seen."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.layout import Layout, assign_slots
from .storage import Bounds, Buffer, Store
from .tokens import UNKNOWN, Tokens

_FULL = "The static cache is full"
_START, _STOP, _TOKEN, _POSITION = range(4)


class SequenceMetadata(Store):
    """For every column of input: each row's bounds after it, so that a crop can return there, and its token."""

    def __init__(self, alignment: int, capacity: int | None) -> None:
        super().__init__(capacity)
        self.alignment = alignment
        self.history = self.add_buffer("history")  # (B, 1, columns, 4) int32
        self.latest_bounds = self.add_state("bounds")  # (B, 2)
        self.n_columns = self.add_state("seen")  # (B, 1), the same in every row
        self._seen: int | None = 0  # the same on the host; None once steps may be replayed without Python
        self._is_plain = False  # the host knows that every column is live, and that each row is one document
        self._n_slots = 0  # the most that a row filled in the latest forward

    @property
    def is_empty(self) -> bool:
        return self.n_columns.value is None

    @property
    def seen(self) -> int:
        """Columns of input so far, padding included."""
        if self.is_empty:
            return 0
        return int(self.n_columns.tensor[0]) if self._seen is None else self._seen

    @property
    def bounds(self) -> Bounds | None:
        return None if self.is_empty else Bounds(*self.latest_bounds.tensor.clone().split(1, 1))

    @property
    def tokens(self) -> Tokens:
        """Of a cache that is not empty."""
        history = self.history.tensor[:, 0, : self.seen]
        stops = history[..., _STOP]
        live = stops.diff(prepend=stops.new_zeros(len(stops), 1)) > 0
        return Tokens(history[..., _TOKEN], history[..., _POSITION], live)

    def is_fixed_step(self, length: int) -> bool:
        """Whether a forward of this length has fixed shapes, and needs nothing from the device."""
        return self.capacity is not None and length == 1 and not self.is_empty

    def advance(
        self, mask: Tensor, ids: Tensor, positions: Tensor | None, starts: Tensor | None, is_next: bool = False
    ) -> Layout:
        """Lays out and records new columns, whose `ids` are (B, T). `mask` covers them, and perhaps the earlier too.

        `is_next` promises one column that follows the latest forward, with a live token in each row's open document.
        """
        length = ids.shape[1]
        live = mask[:, -length:]
        if is_next or (length == 1 and self._stays_plain(mask, starts)):
            return self._advance_by_one(live, ids, positions)
        past = self.bounds or Bounds(*live.new_zeros(2, len(live), 1, dtype=torch.long))
        start, stop = assign_slots(live, starts, *past, self.alignment)
        replayable = torch.compiler.is_compiling() or (live.is_cuda and torch.cuda.is_current_stream_capturing())
        if self.capacity is not None and self.is_fixed_step(length):
            if replayable:
                self._seen = None
            else:
                self.check_room(self.seen + 1)
            # Only the device knows whether it is so after a replay, or after documents left gaps.
            torch._assert_async(((stop <= self.capacity) & (self.n_columns.tensor < self.capacity)).all(), _FULL)
            layout, n_columns = Layout(live, start, stop, past, self.capacity), self.capacity
        else:
            self.check_mask(mask[:, :-length])
            layout, n_columns = Layout.measured(live, start, stop, past), self.seen + length
            self.check_room(max(n_columns, layout.n_slots))
            self._is_plain = self.capacity is None and layout.plain and layout.n_slots == n_columns
            self._n_slots = layout.n_slots
        seen = past.stop if self.is_empty else self.n_columns.tensor
        positions = layout.index if positions is None else positions
        entries = torch.stack([start, stop, ids.to(stop), positions.to(stop).expand_as(stop)], 2)
        columns = seen + torch.arange(length, device=live.device)
        self.history.write(entries[:, None].int(), columns, torch.ones_like(live), n_columns)
        self.latest_bounds.set(entries[:, -1, :2])
        self.n_columns.set(seen + length)
        if self._seen is not None:
            self._seen += length
        return layout

    def _stays_plain(self, mask: Tensor, starts: Tensor | None) -> bool:
        if not self._is_plain or mask.shape[1] not in (1, self.seen + 1):
            return False
        return bool((mask if starts is None else mask > starts).all())

    def _advance_by_one(self, live: Tensor, ids: Tensor, positions: Tensor | None) -> Layout:
        """The commonest decode step, in four or five operators. A GPU waits for the launch of each."""
        seen, (start, past_stop) = self.seen, self.latest_bounds.tensor.chunk(2, 1)
        stop = past_stop + 1
        positions = past_stop - start if positions is None else positions.to(stop).expand_as(stop)
        entries = torch.cat([start, stop, ids.to(stop), positions], 1)
        self.history.write_from(seen, entries.int().view(-1, 1, 1, 4))
        self.latest_bounds.replace(entries.narrow(1, 0, 2))
        self.n_columns.replace(stop if self._is_plain else self.n_columns.tensor + 1)
        self._seen, self._n_slots = seen + 1, (seen if self._is_plain else self._n_slots) + 1
        if self._is_plain and len(stop) > 1:
            live, start, stop, past_stop = live[:1], start[:1], stop[:1], past_stop[:1]
        layout = Layout(live, start, stop, (start, past_stop), self._n_slots)
        layout.plain, layout.all_live, layout.goes_on = self._is_plain, True, True
        return layout

    def slots_before(self, length: int, distance: int) -> Tensor:
        """(B, length): for each of the newest columns, the slots that were filled `distance` columns before it."""
        last = self.n_columns.tensor
        columns = last + torch.arange(-length - distance, -distance, device=last.device)
        return self.history.tensor[:, 0, :, _STOP].gather(1, columns.clamp(min=0)) * (columns >= 0)

    def bounds_after(self, columns: int) -> Bounds:
        return Bounds(*self.history.tensor[:, 0, columns - 1, :2].long().split(1, 1))

    def crop(self, columns: int) -> None:
        self.latest_bounds.set(torch.cat(self.bounds_after(columns), 1))
        self.n_columns.set(torch.full_like(self.n_columns.tensor, columns))
        self._seen = None if self._seen is None else columns

    def clear(self) -> None:
        super().clear()
        self._is_plain = False
        self._seen = None if self._seen is None else 0

    def entries_in_use(self, buffer: Buffer, slots: Tensor) -> Tensor:
        return self.n_columns.tensor

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.check_room(max(int(tensors["seen"].max()), int(tensors["bounds"].max())))
        history = tensors["history"]  # format 1 holds no tokens
        super().restore(tensors | {"history": F.pad(history, (0, 4 - history.shape[3]), value=UNKNOWN)})
        self._seen, self._is_plain = int(tensors["seen"][0]), False

    def check_room_after(self, columns: int, n_tokens: int) -> None:
        """For that many tokens after the first `columns`, which gaps between documents may have pushed further."""
        if self.capacity is not None:
            self.check_room(max(columns, columns and int(self.bounds_after(columns).stop.max())) + n_tokens)

    def check_room(self, needed: int) -> None:
        if self.capacity is not None and needed > self.capacity:
            raise ValueError(f"{_FULL}: it holds {self.capacity} tokens and needs {needed}. Raise max_cache_len.")

    def check_mask(self, mask: Tensor) -> None:
        """`mask` is what a forward was given for the cached columns, if anything."""
        if not mask.shape[1]:
            return
        if mask.shape[1] != self.seen:
            raise ValueError(
                f"attention_mask covers {mask.shape[1]} earlier tokens, but the cache has seen {self.seen}. "
                "Pass a mask over the cached tokens followed by the new ones."
            )
        live = self.tokens.live
        if not torch.equal(live, mask.to(live)):
            raise ValueError(
                "attention_mask differs from the mask that the cached tokens were read with, and a cache cannot hide "
                "or reveal them afterwards. Keep that part of the mask, or crop the cache."
            )
