"""Where `generate` cuts a prompt into forwards."""

import torch

from ..cache.base import FewKeysCache
from ..ops.tiles import TILE
from .prompt import Prompt

QUESTION = 256  # tokens: the next prompt is expected to part from this one no further back than that
_FEW_TOKENS = 16  # reading them again costs less than one more forward
_TOKENS_PER_THREAD = 512


def snapshot_columns(start: int, shared: int, length: int) -> list[int]:
    """Where the next prompt may part from this one, which is read from `start` and shared a prefix with the last."""
    columns = [end - QUESTION for end in (shared, length) if end > start + 2 * QUESTION]
    if shared > start + _FEW_TOKENS:
        columns.append(min(shared, length - 1))
    return [*columns, length]


def chunk_size(prompt: Prompt, cache: FewKeysCache) -> int | None:
    """On a CPU, a chunk's activations stay in the processor's cache, and Ctrl-C is answered soon."""
    has_tiles = hasattr(cache.config, "strict_budget")
    if not (prompt.tokens.live.is_cpu and cache.config.has_dense_form) or (has_tiles and not _is_aligned(prompt)):
        return None
    n_tokens = _TOKENS_PER_THREAD * min(max(torch.get_num_threads(), 2), 16)
    return max(n_tokens // len(prompt.tokens.live) // TILE, 4) * TILE


def keep_temporaries_mapped() -> None:
    """glibc hands large freed blocks back to the system, and faulting them in again took a tenth of a chunk's time.

    It raises its limits for that to the largest block freed so far, up to 32 MiB. Other allocators are not affected.
    """
    torch.empty(2**25 - 2**17, dtype=torch.uint8, device="cpu")


def between_tiles(prompt: Prompt, stops: list[int]) -> list[int]:
    """A cut inside a tile of queries would change how it is read. The last stop ends the reading, and stays."""
    *cuts, end = stops
    return [*(cut // TILE * TILE for cut in cuts), end] if cuts and _is_aligned(prompt) else [end]


def _is_aligned(prompt: Prompt) -> bool:
    """Whether every row is one document that starts in the first column, so that their tiles lie alike."""
    return bool(prompt.tokens.live.all() and prompt.tokens.positions[:, 1:].all())
