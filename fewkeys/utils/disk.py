"""One error for a full disk, which each library reports in its own way."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

# tokenizers raises a bare Exception with the system's words. torch.save hides them behind the last three.
_SYMPTOMS = re.compile(
    r"No space left on device|[Nn]ot enough (space on the )?disk|(Disk|Disc) quota exceeded|File too large"
    r"|file write failed|unexpected pos \d+ vs|iostream error"
)


class DiskFullError(OSError):
    pass


@contextmanager
def explain_full_disk(place: str | os.PathLike[str], way_out: str) -> Iterator[None]:
    """Turns a write that found no room into a `DiskFullError`. `way_out` ends "Free some space, ..."."""
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        chain: list[BaseException] = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:  # it may be a circle
            chain.append(cause)
        if not any(_SYMPTOMS.search(str(link)) for link in chain):
            raise
        raise DiskFullError(
            f"Cannot write to {place}: the disk is full, or a quota or a file size limit is reached. "
            f"Free some space, {way_out}."
        ) from error


@contextmanager
def explain_full_cache() -> Iterator[None]:
    """The same, while data is read or tokenised."""
    with explain_full_disk("the datasets cache", "or set HF_DATASETS_CACHE to a folder on another disk"):
        yield
