"""The training loss of any causal LM, in memory that does not grow with length x vocabulary."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ..configuration.stock import is_stock
from ..conversion.families import LLAMA_LIKE
from ..modeling.inputs import IGNORED
from ..utils.distillation import distillation_loss
from ..utils.losses import DeferredLogits, cross_entropy, deferred_logits, token_chunks


def summed_losses(
    model: PreTrainedModel,
    batch: dict[str, Any],
    *,
    label_smoothing: float = 0.0,
    teacher: PreTrainedModel | None = None,
    teacher_weight: float = 0.0,
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext,
    wrapper: Callable[..., Any] | None = None,
    is_sharded: bool = False,
) -> tuple[Tensor, Tensor]:
    """(1 - w) * cross-entropy + w * KL(teacher || model), and the model's auxiliary loss, each summed over the targets.

    `batch` has `input_ids`, `position_ids` and unshifted `labels`, all (B, T).
    """
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    is_target = targets != IGNORED
    student = deferred_logits(model, batch, wrapper, is_sharded)
    columns = [student.hidden[is_target.to(student.hidden.device)], targets[is_target]]
    if teacher is not None:
        with torch.no_grad(), autocast():
            taught = _teacher_logits(teacher, batch["input_ids"], batch.get("position_ids"))
        columns.append(taught.hidden[is_target.to(taught.hidden.device)])

    def chunk_loss(rows: Tensor, labels: Tensor, teacher_rows: Tensor | None = None) -> Tensor:
        with autocast():  # which accelerate has put only around the outermost module
            logits = student.logits(rows)
        loss = cross_entropy(logits, labels, label_smoothing).sum()
        if teacher_rows is None:
            return loss
        with torch.no_grad(), autocast():
            teacher_logits = taught.logits(teacher_rows).to(logits.device)
        return (1 - teacher_weight) * loss + teacher_weight * distillation_loss(logits, teacher_logits)

    # The backward pass computes each chunk's logits again, but for the last, with which it starts.
    *earlier, last = token_chunks(model, *columns)
    loss = sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in earlier) + chunk_loss(*last)
    return loss, student.aux_loss * is_target.sum().to(loss)


def _teacher_logits(teacher: PreTrainedModel, tokens: Tensor, positions: Tensor | None) -> DeferredLogits:
    """Of rows (B, T) in which each position 0 starts a document. A teacher that might mix them reads one at a time."""
    if positions is None:
        return deferred_logits(teacher, {"input_ids": tokens})
    is_known = not is_stock(teacher.config) or teacher.config.model_type in LLAMA_LIKE
    if getattr(teacher, "keeps_documents_apart", is_known):  # a stock mask does so without a padding mask or a cache
        return deferred_logits(teacher, {"input_ids": tokens, "position_ids": positions})
    documents = tokens.flatten().tensor_split((positions.flatten() == 0).nonzero()[1:, 0].cpu())
    parts = [deferred_logits(teacher, {"input_ids": document[None]}) for document in documents]
    return parts[0]._replace(hidden=torch.cat([part.hidden[0] for part in parts]).unflatten(0, tokens.shape))
