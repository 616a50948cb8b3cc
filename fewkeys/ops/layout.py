"""Where each token of a forward belongs: whether it is live, its document, and its slot among the row's keys.

Live tokens fill a row's slots in order. Padding takes none, and a document starts at a multiple of the alignment, so a
block counted from the document's start is also a block counted from slot 0.
"""

import copy

import torch
from torch import Tensor

from .modes import refuse_export, refuse_vmap
from .types import Memo, Span


def document_starts(live: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Tensor | None:
    """(B, T): the tokens that open a document, or None if nothing says so."""
    refuse_export()  # every forward comes here first
    refuse_vmap(live, position_ids, cu_seq_lens)
    starts = None if position_ids is None else live & (position_ids == 0)
    if cu_seq_lens is not None:
        listed = torch.isin(torch.arange(live.numel(), device=live.device), cu_seq_lens.to(live.device)).view_as(live)
        starts = listed if starts is None else starts | listed
    return starts


def assign_slots(
    live: Tensor, starts: Tensor | None, past_start: Tensor, past_stop: Tensor, alignment: int = 1
) -> tuple[Tensor, Tensor]:
    """After each token, the first slot of the open document and the first free slot. The past ones are (..., 1)."""
    count = live.cumsum(-1)
    if starts is None:
        return past_start.expand_as(count), past_stop + count
    past_length = past_stop - past_start
    length = count - torch.where(starts, count - live.long(), -past_length).cummax(-1).values
    stop = past_stop + count
    if alignment > 1:
        closed_length = torch.cat([past_length, length[..., :-1]], -1)
        stop = stop + (starts * (-closed_length % alignment)).cumsum(-1)
    return stop - length, stop


class Layout(Memo):
    """The tokens of one forward. Tensors are (B, T), or (1, T) where all rows agree."""

    def __init__(self, live: Tensor, start: Tensor, stop: Tensor, past: tuple[Tensor, Tensor], n_slots: int) -> None:
        """A layout about which the host knows only a bound on the slots. `measured` learns the rest."""
        super().__init__()
        self.live, self.start, self.stop = live, start, stop
        self.past_start, self.past_stop = past  # (B, 1)
        self.n_slots = n_slots  # no row fills more
        self.n_new = live.shape[1]  # no row gains more slots, but for the gap before a single token
        self.fresh = False  # no row has a past
        self.plain = False  # no padding, one document, and the same past in every row
        self.all_live = False  # no new token is padding
        self.goes_on = False  # each row adds one live token to its open document, on a growing cache

    @classmethod
    def measured(cls, live: Tensor, start: Tensor, stop: Tensor, past: tuple[Tensor, Tensor]) -> Layout:
        """Waits for the device once, to size storage exactly and to spot the plain case."""
        end, past_stop = stop[:, -1:], past[1]
        plain = live.all() & (start == 0).all() & (end == end[:1]).all()
        n_slots, n_new, n_past, is_plain = torch.stack(
            [end.max(), (end - past_stop).max(), past_stop.max(), plain]
        ).tolist()
        rows = slice(1 if is_plain else None)
        layout = cls(live[rows], start[rows], stop[rows], (past[0][rows], past_stop[rows]), max(n_slots, 1))
        layout.all_live = bool(is_plain)
        layout.n_new, layout.fresh, layout.plain = max(n_new, 1), n_past == 0, bool(is_plain)
        return layout

    @classmethod
    def without_past(cls, live: Tensor, starts: Tensor | None, alignment: int = 1) -> Layout:
        zero = live.new_zeros(len(live), 1, dtype=torch.long)
        return cls.measured(live, *assign_slots(live, starts, zero, zero, alignment), (zero, zero))

    @property
    def index(self) -> Tensor:
        """Each token's index in its document."""
        return self.once("index", lambda: (self.stop - self.start - 1).clamp(min=0))

    @property
    def slot(self) -> Tensor:
        """Each live token's slot."""
        return self.once("slot", lambda: self.stop - 1 if self.all_live else (self.stop - 1).clamp(min=0))

    @property
    def first_slot(self) -> Tensor:
        """(B, 1): no new token lies before this slot, and a single one lies in it."""
        return self.slot if self.live.shape[1] == 1 else self.past_stop

    @property
    def opens_document(self) -> Tensor:
        return self.once("opens", lambda: self.live & (self.index == 0))

    def sees_all(self, window: int | None) -> bool:
        """Whether the host knows that the last query of each row has every key in its window."""
        return self.plain and (window is None or window >= self.n_slots)

    def span(self, window: int | None = None, skip: int = 0, unit: int = 1, sinks: int = 0) -> Span:
        """The keys at distances skip <= i - j < window, without the document's first `sinks`.

        With a `unit`, the span counts the blocks of that many keys which lie wholly inside.
        """

        def build() -> Span:
            lo = self.start + min(sinks, self.n_slots) if sinks else self.start
            if window is not None and window < self.n_slots:
                lo = torch.maximum(lo, self.stop - window)
            hi = self.stop - min(skip, self.n_slots) if skip else self.stop
            hi = hi if self.all_live else hi * self.live
            width = -(-min(window or self.n_slots, self.n_slots) // unit)
            if unit > 1:
                lo, hi = lo // unit, hi // unit
            return Span(lo, hi, width)

        return self.once(("span", window, skip, unit, sinks), build)

    def bias(self, window: int | None, n_keys: int, dtype: torch.dtype) -> Tensor:
        """(B, 1, T, n_keys): `span(window)` as an additive mask for PyTorch's attention."""

        def build() -> Tensor:
            # PyTorch would copy a mask whose rows are not aligned, in every layer.
            slots = torch.arange(-(-n_keys // 16) * 16, device=self.stop.device)
            lo = self.start if window is None else torch.maximum(self.start, self.stop - window)
            is_hidden = (slots < lo[..., None]) | (slots >= self.stop[..., None])
            bias = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
            return bias[:, None, :, :n_keys]

        return self.once(("bias", window, n_keys, dtype), build)

    def sink_span(self, sinks: int) -> Span:
        return self.once(
            ("sinks", sinks),
            lambda: Span(self.start, torch.minimum(self.stop, self.start + sinks) * self.live, width=sinks),
        )

    def reframed(self, start: Tensor, stop: Tensor, n_slots: int) -> Layout:
        """The same tokens, with their keys at other places."""
        frame = Layout(self.live, start, stop, (self.past_start, self.past_stop), n_slots)
        frame.all_live = self.all_live
        return frame

    def last(self, n_tokens: int) -> Layout:
        """The newest tokens, as if the others had been cached."""
        if n_tokens == self.live.shape[1]:
            return self
        new, old = slice(-n_tokens, None), slice(-n_tokens - 1, -n_tokens)
        past = self.start[:, old], self.stop[:, old]
        return Layout(self.live[:, new], self.start[:, new], self.stop[:, new], past, self.n_slots)

    def to(self, device: torch.device, non_blocking: bool = False) -> Layout:
        """Lets accelerate move the layout along with a layer's other inputs."""

        def move() -> Layout:
            moved = copy.copy(self)
            Memo.__init__(moved)
            vars(moved).update({name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)})
            return moved

        return self if self.live.device == device else self.once(device, move)
