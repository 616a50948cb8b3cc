"""Checkpoints that carry their own code and card."""
