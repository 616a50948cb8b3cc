"""The PyTorch back end: small dense tiles over only the keys that are read."""
