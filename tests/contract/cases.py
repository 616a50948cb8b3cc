"""The table that the contract runs over. Windows and budgets are far below the length, so the sparse paths run."""

from copy import deepcopy
from dataclasses import dataclass

import pytest

import fewkeys

LENGTH = 31
BLOCK = 4  # The largest block, and the longest routing round, in the table.

CLASSES = {
    "nsa": (fewkeys.NSAConfig, fewkeys.NSACache),
    "memory_sparse": (fewkeys.MemorySparseConfig, fewkeys.IndexCache),
    "growing_memory": (fewkeys.GrowingMemoryConfig, fewkeys.GrowingMemoryCache),
    "mosrah": (fewkeys.MoSRAHConfig, fewkeys.MoSRAHCache),
}

# One shape serves most tests, since each new one costs kernel compilations.
BACKBONE = dict(
    vocab_size=61,
    hidden_size=24,
    intermediate_size=20,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    qk_norm=False,
    max_position_embeddings=1024,
    bos_token_id=None,
    eos_token_id=None,
    pad_token_id=None,
)
YARN = dict(rope_type="yarn", rope_theta=500.0, factor=4.0, original_max_position_embeddings=256)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
BACKBONE_OPTIONS = dict(qk_norm=True, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)


@dataclass(frozen=True)
class Case:
    mechanism: str
    fields: dict

    def but(self, **fields):
        return Case(self.mechanism, self.fields | fields)

    def config(self):
        return CLASSES[self.mechanism][0](**deepcopy(BACKBONE | self.fields))


NSA = Case(
    "nsa", dict(compress_block_size=2, select_block_size=4, nsa_select_topk=4, sliding_window_size=5, gate="sigmoid")
)
MEMORY_SPARSE = Case(
    "memory_sparse", dict(n_memory_tokens=3, sparse_topk=4, local_window_size=7, ternary_projections=False)
)
GROWING_MEMORY = Case("growing_memory", dict(num_hidden_layers=4, kv_share_group=[1, 2, 1], normalize_kv_input=False))
MOSRAH = Case("mosrah", dict(num_mosrah_heads=6, num_selected_heads=2, window_size=5, routing="balanced"))

FULL, SLIDING = "full_attention", "sliding_attention"


def mixed(case, *kinds, **fields):
    """With these layer types, where None is the mechanism's own."""
    kinds = [kind or case.mechanism for kind in kinds]
    return case.but(num_hidden_layers=len(kinds), layer_types=kinds, sliding_window=6, **fields)


CASES = {
    "nsa": NSA,
    "nsa-mass": NSA.but(gate="mass", qk_norm=True),
    "nsa-pretrained": NSA.but(gate="mass", read_summaries=False, select_block_size=2, nsa_select_topk=6),
    "nsa-key": NSA.but(select_by="key", compress_block_size=3, nsa_select_topk=2),
    "nsa-key-tokens": NSA.but(select_by="key", gate="softmax", select_block_size=1),
    "nsa-mass-tokens": NSA.but(gate="mass", compress_block_size=1, select_block_size=1, nsa_select_topk=6),
    "nsa-per-layer": NSA.but(
        num_hidden_layers=3,
        gate="softmax",
        select_block_size=2,
        nsa_select_topk=[3, 4, 6],
        sliding_window_size=[1, 4, 9],
        dense_windows=[None, 6, None],
        no_rope_layers=[1, 1, 0],
        rope_parameters=YARN,
        **BACKBONE_OPTIONS,
    ),
    "memory_sparse": MEMORY_SPARSE,
    "memory_sparse-ternary": MEMORY_SPARSE.but(ternary_projections=True, recent_window_size=2, attention_bias=True),
    "memory_sparse-layer": MEMORY_SPARSE.but(index_scope="layer"),
    "memory_sparse-pretrained": MEMORY_SPARSE.but(
        index_scope="layer", recent_window_size=3, n_memory_tokens=0, num_local_heads=0
    ),
    "memory_sparse-all-local": MEMORY_SPARSE.but(num_local_heads=2, index_topk_freq=1, n_memory_tokens=0),
    "memory_sparse-pattern": MEMORY_SPARSE.but(
        num_hidden_layers=4,
        index_topk_pattern="FFSS",
        sparse_topk=[2, 5, 3, 3],
        local_window_size=[4, 8, 5, 11],
        recent_window_size=[0, 2, 6, 1],
    ),
    "memory_sparse-per-layer": MEMORY_SPARSE.but(
        num_hidden_layers=4,
        index_scope="layer",
        dense_windows=[None, 6, None, None],
        local_window_size=[7, 1, 3, 2],
        recent_window_size=[1, 0, 4, 3],
        no_rope_layers=[1, 1, 1, 0],
        rope_parameters=LLAMA3,
        **BACKBONE_OPTIONS,
    ),
    "growing_memory": GROWING_MEMORY,
    "growing_memory-window": GROWING_MEMORY.but(kv_share_group=2, sliding_window=5, normalize_kv_input=True),
    "growing_memory-off": GROWING_MEMORY.but(kv_share_group=2, use_memory=False, sliding_window=4, n_sink=2),
    "growing_memory-per-layer": GROWING_MEMORY.but(
        sliding_window=[None, 3, 8, 5],
        n_sink=3,
        no_rope_layers=[1, 0, 0, 1],
        rope_parameters=YARN,
        attention_output_bias=False,
        **BACKBONE_OPTIONS,
    ),
    "mosrah": MOSRAH,
    "mosrah-semantic": MOSRAH.but(rope_mode="semantic_sequence", num_mosrah_heads=8, n_sink=2, num_global_heads=0),
    "mosrah-topk": MOSRAH.but(routing="topk", num_mosrah_heads=7, num_selected_heads=3),
    "mosrah-per-layer": MOSRAH.but(
        routing="topk",
        rope_mode="semantic_sequence",
        mosrah_rope_parameters=YARN,
        num_global_heads=3,
        window_size=[1, 8],
        n_sink=1,
        no_rope_layers=[1, 0],
        **BACKBONE_OPTIONS,
    ),
    # What the mechanism's layers share has to cross the plain ones.
    "nsa-mixed": mixed(NSA, SLIDING, None, FULL),
    "memory_sparse-mixed": mixed(MEMORY_SPARSE, FULL, None, SLIDING, None),
    "growing_memory-mixed": mixed(GROWING_MEMORY, None, SLIDING, None, FULL, None, kv_share_group=2, n_sink=1),
    "mosrah-mixed": mixed(MOSRAH, FULL, None, SLIDING, None, n_sink=1),
}

# For inputs of hundreds of tokens, where back ends work in several tiles and change their strategy.
WIDE_NSA = NSA.but(
    num_hidden_layers=1, compress_block_size=8, select_block_size=24, nsa_select_topk=6, sliding_window_size=70
)
WIDE_MEMORY_SPARSE = MEMORY_SPARSE.but(sparse_topk=37, local_window_size=70, recent_window_size=9)
WIDE_CASES = {
    "nsa": WIDE_NSA,
    "nsa-mass": WIDE_NSA.but(gate="mass"),
    "nsa-key": WIDE_NSA.but(select_by="key", nsa_select_topk=3),
    "memory_sparse": WIDE_MEMORY_SPARSE,
    "memory_sparse-layer": WIDE_MEMORY_SPARSE.but(index_scope="layer"),
    "growing_memory": GROWING_MEMORY.but(
        num_hidden_layers=3, kv_share_group=1, sliding_window=[70, None, 150], n_sink=3
    ),
    "mosrah": MOSRAH.but(num_hidden_layers=1, window_size=70, n_sink=3),
    "mosrah-topk": MOSRAH.but(num_hidden_layers=1, window_size=70, routing="topk"),
}


def cases(*names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


every_case = cases(*CASES)
every_mechanism = cases(*CLASSES)
# One case for each distinct way of choosing keys, for the tests that cost too much to run on all.
main_cases = cases(*CLASSES, "nsa-mass", "nsa-key", "memory_sparse-layer", "growing_memory-off", "mosrah-topk")
wide_cases = pytest.mark.parametrize("case", WIDE_CASES.values(), ids=WIDE_CASES)
