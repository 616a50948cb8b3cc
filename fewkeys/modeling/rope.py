"""Rotary position embeddings (Su et al., arXiv 2104.09864), in Llama's convention."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..configuration.base import FewKeysConfig
from ..ops.rotary import rotate
from ..ops.types import accumulation_dtype


class Rotation(NamedTuple):
    positions: Tensor  # (B, T)
    cos: Tensor  # (B, 1, T, D)
    sin: Tensor  # with its first half negated

    def apply(self, x: Tensor, backend: str) -> Tensor:
        return rotate(x, self.cos, self.sin, backend)


class Rope:
    """Not a module: as a buffer, the frequencies would be rounded by `model.to(torch.bfloat16)`."""

    def __init__(self, config: FewKeysConfig, parameters: dict[str, Any] | None) -> None:
        config = copy.copy(config)
        config.rope_parameters = {"rope_theta": 10000.0, **(parameters or {})}
        config.standardize_rope_params()
        kind, size = config.rope_parameters["rope_type"], config.head_dim
        with torch.device("cpu"):  # models are built on the meta device
            if kind == "default":
                exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
                self.frequencies, self.factor = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
            else:
                self.frequencies, self.factor = ROPE_INIT_FUNCTIONS[kind](config)

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        frequencies = self.frequencies  # read once, since DataParallel's threads share this object
        if frequencies.device != positions.device:
            frequencies = self.frequencies = frequencies.to(positions.device)
        angles = positions[:, None, :, None].to(accumulation_dtype(dtype)) * frequencies
        cos, sin = (angles.cos() * self.factor).to(dtype), (angles.sin() * self.factor).to(dtype)
        return Rotation(positions, torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))
