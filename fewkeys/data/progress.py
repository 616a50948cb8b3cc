"""One bar in place of those of `datasets`."""

from collections.abc import Iterator
from contextlib import contextmanager

import datasets
from tqdm.auto import tqdm

from ..utils.progress import progress as shared_progress


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[tqdm]:
    """Counts characters."""
    were_off = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        with shared_progress(None, description, total=total, unit="", unit_scale=True) as bar:
            yield bar
    finally:
        if not were_off:
            datasets.enable_progress_bars()
