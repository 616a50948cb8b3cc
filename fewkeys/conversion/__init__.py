"""Gives a pretrained model one of the mechanisms."""

from .api import convert
from .report import ConversionReport, PoorFitError

__all__ = ["ConversionReport", "PoorFitError", "convert"]
