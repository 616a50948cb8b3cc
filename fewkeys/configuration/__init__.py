"""A base config, and one per mechanism."""
