"""The Triton back end. Imported on first use, since Triton is optional.

In the kernels, `x_at` points to tensor x. A tile has ROWS query heads by KEYS keys, FlashAttention's BLOCK_M and
BLOCK_N. G heads of one query share a program, a head set is the heads that share keys and a list, and PADDED_X is X
rounded up to a power of two. Token-major means (B, T, H, ...).
"""
