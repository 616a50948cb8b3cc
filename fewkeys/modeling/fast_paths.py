"""Under `strict_budget=False`, sends a prompt's tokens to modeling/prefill.py, and new ones to modeling/decode.py."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.primitives import Attend, Primitives
from ..ops.types import Partial
from .attention import SharedIndices, Step
from .decode import decodes_densely, short_contexts, smallest_budget


def with_fast_paths(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a mechanism's attention, to tell a prompt's tokens from new ones under `strict_budget=False`."""

    @functools.wraps(attend)
    def attend_by_kind(q: Tensor, keys: Keys, step: Step, *weights: Any) -> Tensor:
        if step.prefill is None or step.dense:
            return attend(q, keys, step._replace(prefill=None), *weights)

        length = step.layout.live.shape[1]
        if (n_decoded := step.prefill.n_decoded(length)) >= q.shape[2]:
            return _decode(attend, q, keys, step, weights)
        out = _read_prompt(_bound(attend, q, keys, step, weights), q, keys, step, step.prefill.after_prompt(length))
        if n_decoded and step.layout.n_slots > STRICT_UP_TO:
            draft = step._replace(indices=step.layout.once("draft's indices", SharedIndices))
            last_q, last_keys, *last_weights = (_last(x, n_decoded) for x in (q, keys, *weights))
            out[:, :, -n_decoded:] = _decode(attend, last_q, last_keys, draft, last_weights)
        return out

    return attend_by_kind


def _bound(attend: Callable[..., Tensor], q: Tensor, keys: Keys, step: Step, weights: Any) -> Callable[..., Tensor]:
    return lambda **changes: attend(q, keys, step._replace(**changes), *weights)


def _last(x: Any, n_tokens: int) -> Any:
    """One of a mechanism's arguments, for the newest tokens alone."""
    if isinstance(x, Keys):
        return x._replace(layout=x.layout.last(n_tokens))
    if isinstance(x, Partial):
        return Partial(*(part[:, :, -n_tokens:] for part in x))
    return x[:, :, -n_tokens:] if isinstance(x, Tensor) else x


def _decode(attend: Callable[..., Tensor], q: Tensor, keys: Keys, step: Step, weights: Any) -> Tensor:
    has_other_keys = any(isinstance(x, (Keys, Partial)) for x in weights)  # local heads, or memory tokens
    if not has_other_keys and (dense := plain_step(q, keys, step)):
        step.cache.skip_selection()
        return dense(q, keys.keys, keys.values)
    run = _bound(attend, q, keys, step, weights)
    if step.layout.n_slots <= STRICT_UP_TO:
        return run(prefill=None)
    if not decodes_densely(q, keys, step):
        return run(approximate=True)
    out, is_short = run(dense=True, prefill=None), short_contexts(step.layout, step)
    return out if is_short is None else run(prefill=None).where(is_short[:, :, -out.shape[2] :], out)


def plain_step(q: Tensor, keys: Keys, step: Step) -> Attend | None:
    """If a step is dense attention and nothing else, the function for it. Short steps are bound by the host, so the
    layers then skip the mechanism's work, and share all that is decided here.
    """
    if step.cache.capacity is not None:  # its tensors stay in place, and its launches are replayed
        return None
    if not step.layout.once("is plain step", lambda: _is_plain_step(q, keys, step)):
        return None
    k, v, layout, _ = keys
    form = "plain step", step.cache.primitives, q.shape, k.shape, q.dtype, step.scale, step.dropout
    return step.layout.once(form, lambda: step.primitives(q).step(q, k, v, layout))


def _is_plain_step(q: Tensor, keys: Keys, step: Step) -> bool:
    length = step.layout.live.shape[1]
    if step.prefill is None or step.dense or step.layout.fresh or length > 1 or not step.prefill.n_decoded(length):
        return False
    if step.layout.n_slots <= STRICT_UP_TO:
        return step.layout.n_slots <= smallest_budget(step)
    return decodes_densely(q, keys, step) and short_contexts(step.layout, step) is None


def _read_prompt(run: Callable[..., Tensor], q: Tensor, keys: Keys, step: Step, n_following: Sequence[int]) -> Tensor:
    """Documents of more than STRICT_UP_TO tokens take the mechanism's dense path, which ends in `prompt_attention`.
    Shorter ones keep the per-query top-k, so a mixed batch runs both.
    """
    if (step.cache.capacity or 0) > STRICT_UP_TO and step.config.ranks_single_keys(step.layer_idx):
        step.cache.key_codes(keys.keys, Primitives(step.config.backend, q).reads_codes)  # a compiled step cannot
    if step.layout.n_slots + max(n_following) <= STRICT_UP_TO:
        return run(prefill=None)
    out = run(dense=True)
    is_strict = step.layout.once("strict tokens", lambda: _strict_tokens(step, n_following))
    return out if is_strict is None else run(prefill=None).where(is_strict[:, None, -q.shape[2] :, None], out)


def _strict_tokens(step: Step, n_following: Sequence[int]) -> Tensor | None:
    """(B, T): the tokens in documents that are longer than the budget but not long. None if there are none."""
    layout, start, stop = step.layout, step.layout.start, step.layout.stop
    ends = stop.new_zeros(len(stop), layout.n_slots + 1).scatter_reduce_(1, start, stop, "amax").gather(1, start)
    lengths = ends - start + stop.new_tensor(n_following)[:, None] * (start == start[:, -1:])
    is_strict = layout.live & (lengths <= STRICT_UP_TO) & (lengths > smallest_budget(step))
    return is_strict if is_strict.any() else None
