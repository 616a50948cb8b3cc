"""Next-token losses of any causal LM, from the logits of one chunk of tokens at a time.

torch's `linear_cross_entropy` would not serve: it takes no teacher, and knows nothing of what a model does to its
logits after the output layer.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..ops.types import accumulation_dtype

_CPU_CHUNK, _GPU_CHUNK = 2**24, 2**26  # logits at a time. Each chunk reads the output layer's weights again.
_MOST_SCORED = 4096


class DeferredLogits(NamedTuple):
    """A forward pass whose logits are still to be computed, for any rows of `hidden`."""

    hidden: Tensor  # (B, T, H): the input of the output layer
    logits: Callable[[Tensor], Tensor]  # (n, H) -> (n, vocabulary)
    aux_loss: Tensor | float = 0.0  # what the model adds to its cross-entropy, such as a router's weighted loss


def deferred_logits(
    model: PreTrainedModel, inputs: dict[str, Any], wrapper: Callable[..., Any] | None = None, is_sharded: bool = False
) -> DeferredLogits:
    """Runs `model`, through a `wrapper` such as DDP, on `inputs`. With labels among them, it gives its `aux_loss`.

    Families scale, soft-cap or trim their logits in their own `forward`. So `logits` calls that again, with the
    backbone's earlier result in place of the backbone, and with the given rows as the output layer's input.
    """
    inputs, config = {**inputs, "use_cache": False}, model.config.get_text_config()
    if "labels" in inputs and getattr(config, "z_loss_coefficient", None):
        raise ValueError("This model's z-loss needs all logits at once. Set z_loss_coefficient to 0 in its config.")
    if not any(hasattr(config, name) for name in ("router_aux_loss_coef", "output_router_logits")):
        inputs.pop("labels", None)  # nothing to add, and older families would bypass `loss_function`
    head, backbone, seen = model.get_output_embeddings(), model.base_model, {}
    is_whole = head is None or is_sharded  # sharded weights exist only during the wrapper's call

    def keep_hidden(forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        seen["hidden"] = hidden
        return forward(hidden[:, -1:])

    def run_once(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "backbone" not in seen:
            seen["backbone"] = forward(*args, **kwargs)
        return seen["backbone"]

    @contextmanager
    def intercepted(around_head: Callable[..., Tensor]) -> Iterator[None]:
        with _around_forward(head, around_head), _around_forward(None if backbone is model else backbone, run_once):
            yield

    def logits(rows: Tensor) -> Tensor:
        with intercepted(lambda forward, _: forward(rows[None])):
            return model.forward(input_ids=inputs["input_ids"][:1, :1], use_cache=False).logits[0]

    with ExitStack() as stack:
        if "labels" in inputs:
            owner = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
            stack.callback(setattr, owner, "loss_function", owner.loss_function)
            owner.loss_function = lambda logits, *_, **__: logits.new_zeros((), dtype=accumulation_dtype(logits.dtype))
        if not is_whole:
            stack.enter_context(intercepted(keep_hidden))
        output = (model if wrapper is None else wrapper)(**inputs)
    aux_loss = output.get("loss", 0.0)
    if is_whole:
        return DeferredLogits(output["logits"], lambda rows: rows, aux_loss)
    return DeferredLogits(seen["hidden"][:, -inputs["input_ids"].shape[1] :], logits, aux_loss)


@contextmanager
def _around_forward(module: nn.Module | None, function: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile `module(x)` is `function(forward, x)`. Unlike a hook, that can skip the forward."""
    if module is None:
        yield
        return
    own, forward = vars(module).get("forward"), module.forward  # accelerate sets one on the instance too
    module.forward = lambda *args, **kwargs: function(forward, *args, **kwargs)  # type: ignore[method-assign]
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own  # type: ignore[method-assign]


def token_chunks(model: PreTrainedModel, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Splits tensors (n, ...) alike, into chunks whose logits have a bounded size."""
    n_logits = _CPU_CHUNK if tensors[0].is_cpu else _GPU_CHUNK
    size = max(n_logits // model.config.get_text_config().vocab_size, 1)
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """(n, vocabulary) and (n,) -> (n,), in at least float32."""
    logits, targets = logits.to(accumulation_dtype(logits.dtype)), targets.to(logits.device)
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)


@torch.no_grad()
def _scores_at(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, score: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    hidden, logits, _ = deferred_logits(model, {"input_ids": tokens[None].to(model.device)})
    chunks = token_chunks(model, hidden[0, (positions - 1).to(hidden.device)], tokens[positions])
    return torch.cat([score(logits(rows), targets) for rows, targets in chunks]).cpu()


def losses_at(model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
    """The loss of each of tokens[positions], given the tokens before it. `tokens` is (T,)."""
    return _scores_at(model, tokens, positions, cross_entropy).float()


def is_likeliest_at(model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
    """Whether greedy decoding would give each of tokens[positions] after the tokens before it."""
    return _scores_at(model, tokens, positions, lambda logits, targets: logits.argmax(1).cpu() == targets.cpu())


def even_sample(positions: Tensor) -> Tensor:
    """At most 4,096 of them, since the output layer is much of a small model's time."""
    return positions[:: -(-len(positions) // _MOST_SCORED)]


def token_losses(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The losses of a passage's tokens, or of an even sample if there are many."""
    return losses_at(model, tokens, even_sample(torch.arange(1, len(tokens))))


def perplexity(losses: Tensor) -> float:
    return float(losses.double().mean().exp())
