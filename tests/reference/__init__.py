"""Per-token float64 models of one document, written from the specification. They share no code with the package."""

from tests.reference import backbone, growing_memory, memory_sparse, mosrah, nsa

MECHANISMS = {"nsa": nsa, "memory_sparse": memory_sparse, "growing_memory": growing_memory, "mosrah": mosrah}


def reference_forward(mechanism, config, parameters, tokens, positions=None, reads=None):
    """Return the logits (T, vocabulary) of one document, and its auxiliary loss or None.

    `reads` receives what each query attended to: see `Layer.note`.
    """
    return backbone.causal_lm(MECHANISMS[mechanism].attention, config, parameters, tokens, positions, reads)
