"""Gives each layer the `prefill_threshold` that it needs, so that a prompt reads no more keys in all."""

from typing import Any

import torch
from torch import Tensor

from .allocation import Choice, cheapest
from .sensitivity import SensitivityProbe

_FACTORS = (0.25, 0.5, 1, 2, 4)
_UNITS = 32  # of cost, for the average layer


class ThresholdSearch:
    def __init__(self, config: Any) -> None:
        self.config, self.thresholds = config, [min(config.prefill_threshold * factor, 1.0) for factor in _FACTORS]
        self.n_read, self.divergences = torch.zeros(2, len(config.sparse_layers), len(_FACTORS), dtype=torch.float64)

    def measure(self, probe: SensitivityProbe, sensitivities: list[Tensor]) -> None:
        """Adds one passage."""
        for place, layer in enumerate(self.config.sparse_layers):
            for n, threshold in enumerate(self.thresholds):
                out, n_read = probe.sampled(layer, threshold)
                self.n_read[place, n] += n_read
                self.divergences[place, n] += (sensitivities[place] * probe.error(layer, out)).sum()

    def best(self) -> list[float]:
        """One for every layer of the model."""
        layers, even = self.config.sparse_layers, _FACTORS.index(1)
        costs = (self.n_read / self.n_read[:, even].mean() * _UNITS).round().long()
        choices = [
            Choice(place, place + 1, n, int(costs[place, n]), float(self.divergences[place, n]))
            for place in range(len(layers))
            for n in range(len(_FACTORS))
        ]
        chosen = cheapest(choices, len(layers), len(layers), int(costs[:, even].sum()))
        by_layer = {layers[choice.first]: choice.setting for choice in chosen}
        return [self.thresholds[by_layer.get(n, even)] for n in range(self.config.num_hidden_layers)]
