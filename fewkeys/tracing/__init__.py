"""Which keys chosen queries read, and pictures of them."""
