"""Brings a cache to the longest prefix that it shares with a prompt, so that `generate` reads only the rest."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from ..cache.base import FewKeysCache
from ..cache.fingerprint import checksum
from ..cache.tokens import UNKNOWN, Tokens, as_hash, common_prefix, embedding_hashes

_PLACEHOLDERS = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]


def media_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Images, video and audio, which a multimodal model puts in the place of placeholder tokens."""
    given = {name: inputs.get(name) for name in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL}
    return {name: x for name, x in given.items() if x is not None and len(x)}


def placeholders(config: PreTrainedConfig, input_ids: Tensor) -> Tensor:
    """(B, T): the tokens that stand for media."""
    ids = [x for name in _PLACEHOLDERS if isinstance(x := getattr(config, name, None), int)]
    return torch.isin(input_ids, input_ids.new_tensor(ids))


def token_identities(config: PreTrainedConfig, input_ids: Tensor | None, inputs: Mapping[str, Any]) -> Tensor:
    """(B, T): what a cache remembers of each input token. See cache/tokens.py."""
    if inputs.get("inputs_embeds") is not None:
        return embedding_hashes(inputs["inputs_embeds"])
    assert input_ids is not None
    if not (media := media_of(inputs)):
        return input_ids
    sums = [checksum(x).to(input_ids.device) for x in torch.utils._pytree.tree_leaves(media) if isinstance(x, Tensor)]
    digest = checksum(torch.stack([input_ids.new_zeros(()), *sums]))
    marked = placeholders(config, input_ids)
    return input_ids.where(~marked & marked.any(), as_hash(digest))  # without placeholders, any token may see media


class Prompt:
    """A call's whole input. Where it is only the new tokens, with a mask over all, the earlier ones are unknown."""

    def __init__(self, model: PreTrainedModel, input_ids: Tensor, length: int, inputs: Mapping[str, Any]) -> None:
        self.model, self.length = model, length
        ids, mask, positions = (
            token_identities(model.config, input_ids, inputs),
            inputs.get("attention_mask"),
            inputs.get("position_ids"),
        )
        self.first_given = length - ids.shape[1]
        if positions is None or positions.ndim != 2:
            positions = torch.full_like(ids, UNKNOWN)
        ids, positions = (F.pad(x, (length - x.shape[1], 0), value=UNKNOWN) for x in (ids, positions))
        live = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device, torch.bool)
        self.tokens = Tokens(ids, positions.to(ids.device).expand_as(ids), live)
        # Media cannot be split, so one forward reads all the columns in this range, or none.
        self.media = range(0)
        if media_of(inputs):
            columns = (ids < UNKNOWN).any(0).nonzero()
            self.media = range(int(columns[0]), int(columns[-1]) + 1)

    def can_split_at(self, column: int) -> bool:
        return column not in self.media[1:]

    def shared_prefix(self, cache: FewKeysCache) -> tuple[Tensor | None, int]:
        """The cached row that serves each row of the prompt, unless that is its own, and the columns that all share."""
        cached, n_rows = cache.metadata.tokens, len(self.tokens.ids)
        n_columns = min(cached.ids.shape[1], self.length)
        ours = Tokens(*(x.to(cached.ids.device) for x in self.tokens.first(n_columns)))
        if self.first_given or (cached.ids == UNKNOWN).any():  # then rows cannot be told apart
            if len(cached.ids) > 1:
                cache.check_batch(n_rows)
            if (cached.ids[:, n_columns:] == UNKNOWN).any():
                raise _too_short(cached.ids.shape[1], self.length)
            rows = None if len(cached.ids) == n_rows else torch.zeros(n_rows, dtype=torch.long)
            return rows, int(common_prefix(*self._comparable(cached.first(n_columns), ours)).min())
        cached, ours = self._comparable(cached.first(n_columns), ours)
        own = int(common_prefix(cached, ours).min()) if len(cached.ids) == n_rows else -1
        if own >= max(n_columns - 1, 0):
            return None, own
        lengths, rows = torch.stack(
            [common_prefix(cached.rows(slice(n, n + 1)), ours) for n in range(len(cached.ids))]
        ).max(0)
        if lengths.max() < 2 < cache.metadata.seen / self.length and (cached.live[rows] == ours.live).all():
            raise _too_short(cache.metadata.seen, self.length)  # most likely a question without its document
        shared = int(lengths.min())
        return None if own == shared else rows, shared  # selecting rows copies the whole cache

    def _comparable(self, cached: Tokens, prompt: Tokens) -> tuple[Tokens, Tokens]:
        """Makes the same token equal where one side has its id, and the other a hash."""
        hashed = [bool((x.ids < UNKNOWN).any()) for x in (cached, prompt)]
        if not any(hashed):
            return cached, prompt
        if not self.media:  # placeholders without media mean whatever the cache has there
            prompt = prompt._replace(ids=prompt.ids.where(~placeholders(self.model.config, prompt.ids), UNKNOWN))
        embed = self.model.get_input_embeddings()

        def hashes(tokens: Tokens) -> Tokens:
            is_id = (tokens.ids >= 0) & (tokens.ids < embed.weight.shape[0])
            distinct, places = (tokens.ids * is_id).unique(return_inverse=True)
            hashed = embedding_hashes(embed(distinct[None]))[0].to(is_id.device)
            return tokens._replace(ids=hashed[places].where(is_id, tokens.ids))

        return hashes(cached), hashes(prompt)

    def resume(self, cache: FewKeysCache, n_new: int, can_continue: bool) -> int:
        """Crops the cache, and returns the columns that it shared with the prompt. `n_new` more will follow the prompt.

        The cache may keep fewer: the last token is read in any case, for its logits, and a window or a recurrent layer
        goes back only to a snapshot. Unless the model `can_continue` by several tokens, it reads them all again.
        Whatever is refused leaves the cache as it was.
        """
        rows, shared = (None, 0) if cache.metadata.is_empty else self.shared_prefix(cache)
        kept = cache.nearest_crop(min(shared, self.length - 1))
        if not self.can_split_at(kept):
            kept = cache.nearest_crop(shared := self.media.start)
        if not can_continue and kept < self.length - 1:
            kept = 0
        if kept < self.first_given:
            cache.metadata.check_mask(self.tokens.live[:, : self.first_given])
            raise ValueError("The cache cannot go back to where these tokens begin. Pass the whole prompt.")
        cache.metadata.check_room_after(kept, self.length - kept + n_new)
        cache.crop(kept - cache.metadata.seen)
        if rows is not None:
            cache.batch_select_indices(rows)
        return shared

    def rest_of_document(self, column: int) -> list[int]:
        """By row: the live tokens from this column on that continue the document before it."""
        _, positions, live = (x[:, column:] for x in self.tokens)
        return (live & ((live & (positions == 0)).cumsum(1) == 0)).sum(1).tolist()

    def chunks(self, start: int, stops: list[int], size: int | None) -> list[range]:
        """The columns from `start` to the last of the `stops`, cut at the others and at multiples of `size`."""
        edges = {
            start,
            *(x for x in stops if x > start),
            *(range(start - start % size + size, stops[-1], size) if size else ()),
        }
        return list(itertools.starmap(range, itertools.pairwise(sorted(filter(self.can_split_at, edges)))))


def _too_short(n_cached: int, length: int) -> ValueError:
    return ValueError(
        f"The cache has seen {n_cached} tokens, but the prompt has only {length}, and is not known to start like them. "
        "Pass the cached tokens followed by the new ones, or for another text call cache.reset() first."
    )
