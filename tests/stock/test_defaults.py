import pytest

from fewkeys import MemorySparseConfig, NSAConfig
from fewkeys.training.run import _length


@pytest.mark.parametrize("config_class", [NSAConfig, MemorySparseConfig])
@pytest.mark.parametrize("length", [2048, 8192, 2**17])
def test_a_query_reads_2048_keys_at_any_length(config_class, length):
    assert config_class.for_pretrained({}, {}).keys_read(0, length) == 2048


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"select_block_size": 64}, (4, 64, 28)),
        ({"select_block_size": 1}, (1, 1, 1792)),
        ({"compress_block_size": 16}, (16, 16, 112)),
        ({"compress_block_size": 16, "select_block_size": 64, "nsa_select_topk": 16}, (16, 64, 16)),
    ],
)
def test_unset_block_settings_follow_the_set_ones(given, expected):
    config = NSAConfig.for_pretrained({}, given)
    assert (config.compress_block_size, config.select_block_size, config.nsa_select_topk) == expected


@pytest.mark.parametrize("given", [{"select_block_size": 0}, {"compress_block_size": 3, "select_block_size": 4}])
def test_bad_block_sizes_are_named(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        NSAConfig.for_pretrained({}, given)


@pytest.mark.parametrize("config_class", [NSAConfig, MemorySparseConfig])
@pytest.mark.parametrize(("positions", "expected"), [(1024, 1024), (3000, 3000), (8192, 4096)])
def test_training_rows_outgrow_the_budget(config_class, positions, expected):
    assert _length(None, config_class.for_pretrained({"max_position_embeddings": positions}, {})) == expected
