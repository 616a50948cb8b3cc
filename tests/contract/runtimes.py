"""Where and how precisely a model runs, and so how closely its results must agree."""

from dataclasses import dataclass

import torch

from fewkeys.ops.cpu.support import llvm_obstacle

RUNTIMES = {
    "eager": ("eager", torch.float64),
    "tiled": ("tiled", torch.float64),
    "tiled-float32": ("tiled", torch.float32),
    "llvm": ("llvm", torch.float32),
    "triton": ("triton", torch.float32),
}
DEFAULT_RUNTIMES = {"cpu": ["eager", "tiled", *([] if llvm_obstacle() else ["llvm"])], "cuda": ["tiled", "triton"]}
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}


@dataclass(frozen=True)
class Runtime:
    backend: str
    dtype: torch.dtype
    device: str

    def assert_close(self, actual, expected, label="", dtype=None):
        """Compare relative to the largest entry. `dtype` names a narrower type that the values have passed through."""
        actual, expected = (x.detach().cpu().double() for x in (actual, expected))
        tolerance = TOLERANCES[dtype or self.dtype] * max(1.0, expected.abs().max().item())
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=lambda text: f"{label}\n{text}")

    def assert_all_close(self, actual, expected, dtype=None):
        assert actual.keys() == expected.keys()
        for name in expected:
            self.assert_close(actual[name], expected[name], name, dtype)
