"""Progress bars that appear only once the work has proved long, so that a quick error stays one line."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

_DELAY = 2  # seconds
_LOG_INTERVAL = 20  # seconds between updates where they pile up in a file


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Shown in a job's log too. TQDM_DISABLE=1 turns it off."""
    interval = 1 if sys.stderr.isatty() else _LOG_INTERVAL
    return tqdm(items, desc=description, delay=_DELAY, mininterval=interval, maxinterval=2 * interval, **options)
