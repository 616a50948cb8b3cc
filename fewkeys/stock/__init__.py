"""Our parameter-free mechanisms as `attn_implementation` names on stock models."""
