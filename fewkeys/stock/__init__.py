"""Runs the training-free mechanisms inside transformers' own models."""
