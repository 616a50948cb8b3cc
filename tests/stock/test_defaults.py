import pytest

from fewkeys.configuration.pretrained import PRETRAINED_DEFAULTS, pretrained_config
from fewkeys.training.run import _length


@pytest.mark.parametrize("mechanism", PRETRAINED_DEFAULTS)
@pytest.mark.parametrize("length", [2048, 8192, 2**17])
def test_a_query_reads_2048_keys_at_any_length(mechanism, length):
    assert pretrained_config(mechanism, {}, {}).keys_read(0, length) == 2048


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
    config = pretrained_config("nsa", {}, given)
    assert (config.compress_block_size, config.select_block_size, config.nsa_select_topk) == expected


@pytest.mark.parametrize("given", [{"select_block_size": 0}, {"compress_block_size": 3, "select_block_size": 4}])
def test_bad_block_sizes_are_named(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        pretrained_config("nsa", {}, given)


@pytest.mark.parametrize("mechanism", PRETRAINED_DEFAULTS)
@pytest.mark.parametrize(("positions", "expected"), [(1024, 1024), (3000, 3000), (8192, 4096)])
def test_training_rows_outgrow_the_budget(mechanism, positions, expected):
    assert _length(None, pretrained_config(mechanism, {"max_position_embeddings": positions}, {})) == expected
