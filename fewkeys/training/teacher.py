"""The model whose predictions a student learns."""

from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.base import FewKeysConfig
from ..conversion.config import FAMILIES
from ..utils.loading import config_of, load_tokenizer, load_whole


def check_teacher(teacher: Any, student: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    config = config_of(teacher)
    if not isinstance(config, FewKeysConfig) and config.model_type not in FAMILIES:
        # Others may let packed documents see each other.
        raise ValueError(f"A teacher is a fewkeys, {', '.join(FAMILIES)} model, not {config.model_type}.")
    if config.vocab_size != student.vocab_size:
        raise ValueError(
            f"The teacher has {config.vocab_size:,} tokens and the student {student.vocab_size:,}. "
            "Use a teacher with the student's vocabulary."
        )
    theirs = ours = tokenizer.get_vocab()
    if not isinstance(teacher, torch.nn.Module):
        with suppress(ValueError):  # it need not come with a tokenizer
            theirs = load_tokenizer(teacher).get_vocab()
    # An instruction-tuned model may rename a few special tokens.
    if sum(theirs.get(token) != index for token, index in ours.items()) > len(ours) // 100:
        raise ValueError("The teacher's tokenizer is not the student's. Use a teacher with the student's vocabulary.")


def load_teacher(teacher: Any, device: torch.device) -> PreTrainedModel:
    if not isinstance(teacher, torch.nn.Module):
        teacher = load_whole(teacher, dtype="float32" if device.type == "cpu" else "auto")
    is_placed = hasattr(teacher, "hf_device_map")  # accelerate would go on sending its inputs to the old devices
    return (teacher if is_placed else teacher.to(device)).eval()
