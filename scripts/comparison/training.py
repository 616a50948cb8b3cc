"""One run: a model trained from scratch on a task, and scored on held-out rows."""

import time
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, get_wsd_schedule

from fewkeys.ops.cpu.support import llvm_obstacle

from .models import build
from .tasks import IGNORED, Rows, Task

_STEPS_WORTH_COMPILING = 100


class Run(NamedTuple):
    task: Task
    model: str
    seed: int


def _batches(rows: Rows, size: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """All rows go to the device at once, so that no step waits for a copy."""
    tokens, targets = (torch.from_numpy(x).to(device).long().split(size) for x in rows)
    return list(zip(tokens, targets, strict=True))


def _embed(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    return model.get_input_embeddings()(tokens).sum(2)


def _autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


@torch.no_grad()
def score(model: PreTrainedModel, batches: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """Loss and accuracy per target. The loss comes from the logits, so that it leaves out a router's own."""
    model.eval()
    sums = torch.zeros(3, dtype=torch.float64, device=model.device)
    for tokens, targets in batches:
        with _autocast(model.device):
            logits = model(inputs_embeds=_embed(model, tokens)).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        sums += torch.stack([loss, (logits.argmax(2) == targets).sum(), (targets != IGNORED).sum()])
    model.train()
    total, correct, count = sums.tolist()
    return {"loss": total / count, "accuracy": correct / count}


def train(run: Run, device: torch.device) -> dict[str, Any]:
    """A seed fixes the starting weights, and gives every model the same rows in the same order."""
    task, plan, started = run.task, run.task.plan, time.perf_counter()
    model = build(run.model, plan, task.vocabulary, run.seed).to(device).train()
    if device.type == "cpu" and plan.steps >= _STEPS_WORTH_COMPILING and llvm_obstacle() is None:
        model.config.attention_backend = "llvm"  # "auto" spares short rows the compiler, at up to three times the time
    batches = _batches(task.training(plan.steps * plan.batch, np.random.default_rng(run.seed)), plan.batch, device)
    held_out = _batches(task.held_out(), 4 * plan.batch, device)
    parameters = list(model.parameters())
    groups = [
        {"params": [x for x in parameters if x.ndim > 1], "weight_decay": 0.1},
        {"params": [x for x in parameters if x.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, plan.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = get_wsd_schedule(optimizer, plan.steps // 10, plan.steps * 3 // 10, plan.steps, decay_type="linear")
    scores = {}
    for step, (tokens, targets) in enumerate(batches, 1):
        with _autocast(device):
            loss = model(inputs_embeds=_embed(model, tokens), labels=targets, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in (plan.steps // 2, plan.steps):
            scores["end" if step == plan.steps else "halfway"] = score(model, held_out)
    return {
        "task": task.name,
        "model": run.model,
        "seed": run.seed,
        "parameters": model.num_parameters(),
        "mlp_width": model.config.intermediate_size,
        **scores,
        "seconds": round(time.perf_counter() - started, 1),
    }
