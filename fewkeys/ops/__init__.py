"""Attention primitives on plain tensors. Nothing here imports transformers."""
