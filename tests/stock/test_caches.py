"""Our caches on stock models. Every result is compared with one pass that uses no cache."""

import copy
import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import fewkeys
from fewkeys.compat import CACHE_NAME
from tests.generation.test_compiled import Graphs
from tests.stock import tiny
from tests.stock.families import BUDGETS, MECHANISMS, assert_close, assert_differs

CACHES = {"nsa": fewkeys.NSACache, "memory_sparse": fewkeys.IndexCache}
HYBRID, VISION = "granitemoehybrid", "qwen2_5_vl"
FAMILIES = ["gemma3_text", "qwen3_moe", "phi3", "olmo2", HYBRID, VISION]
IMAGE, LENGTH = 96, 34
TOKENS = torch.randint(3, 90, (2, LENGTH), generator=torch.Generator().manual_seed(0))
PIXELS = torch.randn(2, 16, 3 * 2 * 14 * 14, generator=torch.Generator().manual_seed(0))


@functools.cache
def tiny_model(family, attention):
    config = tiny.tiny_config(family)
    if family == VISION:
        config.update({"video_token_id": 95, "vision_start_token_id": 94, "vision_end_token_id": 93})
    model = tiny.build(AutoModelForImageTextToText if family == VISION else AutoModelForCausalLM, config, attention)
    model.generation_config.update(suppress_tokens=[0, 2, 93, 94, 95, IMAGE])
    if attention in BUDGETS:
        model.config.fewkeys = BUDGETS[attention] | {"attention_backend": "tiled"}
    return model


class Case:
    def __init__(self, family, mechanism):
        self.family, self.cache_class, self.model = family, CACHES[mechanism], tiny_model(family, mechanism)
        self.tokens = TOKENS.clone()
        if family == VISION:
            self.tokens[:, 3:9] = torch.tensor([94, IMAGE, IMAGE, IMAGE, IMAGE, 93])

    def inputs(self, tokens, pixels=PIXELS):
        """Each row has an image, which its first token chooses."""
        if not (tokens == IMAGE).any():
            return {"input_ids": tokens}
        images = pixels[(tokens[:, 0] == TOKENS[1, 0]).long()].flatten(0, 1)
        grid, kinds = torch.tensor([[1, 4, 4]] * len(tokens)), (tokens == IMAGE).long()
        return {"input_ids": tokens, "pixel_values": images, "image_grid_thw": grid, "mm_token_type_ids": kinds}

    @torch.no_grad()
    def read(self, tokens, cache):
        return self.model(**self.inputs(tokens), cache=cache).logits

    @torch.no_grad()
    def one_pass(self, tokens, model=None, pixels=PIXELS):
        return (model or self.model)(**self.inputs(tokens, pixels), use_cache=False).logits

    def generate(self, tokens, pixels=PIXELS, **options):
        fixed = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return self.model.generate(**self.inputs(tokens, pixels), **fixed | options)

    def check(self, tokens, pixels=PIXELS, **options):
        """Generates, and returns the cache and the number of tokens in the first forward."""
        lengths = []
        head = self.model.get_decoder().norm
        with head.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
            output = self.generate(tokens, pixels, **options)
        self.assert_right(output, tokens, pixels)
        return output[CACHE_NAME], lengths[-len(output.logits) :][0]

    def assert_right(self, output, tokens, pixels=PIXELS):
        expected = self.one_pass(output.sequences[:, :-1], pixels=pixels)[:, tokens.shape[1] - 1 :]
        assert_close(torch.stack(output.logits, 1), expected)
        assert type(output[CACHE_NAME]) is self.cache_class


@pytest.fixture(params=[(x, y) for x in FAMILIES for y in MECHANISMS], ids="-".join)
def case(request):
    return Case(*request.param)


def test_generate_makes_our_cache_and_a_dense_prompt_equals_the_source(case):
    dense = case.one_pass(case.tokens, tiny_model(case.family, "eager"))[:, -1]
    sparse = case.generate(case.tokens)
    case.assert_right(sparse, case.tokens)
    assert_differs(sparse.logits[0], dense)
    assert_close(case.generate(case.tokens, dense_prompt=True, max_new_tokens=1).logits[0], dense)


def test_a_saved_cache_serves_a_prompt_that_starts_like_it(case, tmp_path, monkeypatch):
    cache = case.cache_class(case.model.config)
    case.generate(case.tokens[:, :25], cache=cache, max_new_tokens=1)
    monkeypatch.setattr("os.fsync", lambda _: None)  # which takes seconds on a busy disk
    cache.save(tmp_path / "cache")
    cache = case.cache_class.load(tmp_path / "cache", case.model)
    assert case.check(case.tokens, cache=cache) == (cache, LENGTH - 25)
    edited = case.tokens.index_fill(1, torch.tensor([25]), 91)
    assert case.check(edited, cache=cache) == (cache, LENGTH - 25)


def test_rows_are_reordered_and_tokens_cropped(case):
    cache, tokens = case.cache_class(case.model.config), case.tokens
    case.read(tokens[:, :25], cache)
    cache.activate_past_recording()
    case.read(tokens[:, 25:].flip(1), cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(25 - LENGTH)
    assert_close(case.read(tokens.flip(0)[:, 25:], cache), case.one_pass(tokens.flip(0))[:, 25:])


def test_a_step_appends_in_place_and_computes_no_old_summary_again(case):
    cache = case.cache_class(case.model.config)
    case.read(case.tokens[:, :-2], cache)
    case.read(case.tokens[:, -2:-1], cache)  # which may make room
    stored = cache.attention_layers[1].tensors
    addresses = {name: x.data_ptr() for name, x in stored.items() if name.endswith(("keys", "values"))}
    assert {"keys", "values"} <= addresses.keys()
    if case.cache_class is fewkeys.NSACache:
        stored["summary_keys"][:, :, 0] = 7
    case.read(case.tokens[:, -1:], cache)
    stored = cache.attention_layers[1].tensors
    assert {name: stored[name].data_ptr() for name in addresses} == addresses
    assert case.cache_class is fewkeys.IndexCache or (stored["summary_keys"][:, :, 0] == 7).all()


def test_assisted_decoding(case):
    if case.family == HYBRID and CACHE_NAME != "cache":
        with pytest.raises(ValueError, match="stateful"):  # transformers 5.17's own refusal
            case.generate(case.tokens[:1], prompt_lookup_num_tokens=3)
        return
    assistant = copy.deepcopy(case.model)
    assistant.config.fewkeys = {"attention_backend": "tiled"}  # so that some drafts are wrong
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    case.check(case.tokens[:1], assistant_model=assistant)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_another_image_is_read_again(mechanism):
    case = Case(VISION, mechanism)
    cache, _ = case.check(case.tokens[:1])
    assert case.check(case.tokens[:1], cache=cache)[1] == 1
    assert case.check(case.tokens[:1], -PIXELS, cache=cache)[1] == LENGTH - 4


@pytest.mark.parametrize("length", [19, 22])  # the limit is passed in decoding, or by the prompt
def test_phi3_keeps_the_cache_where_its_rope_changes(length):
    case, factors = Case("phi3", "nsa"), {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    config = tiny.tiny_config("phi3", rope_parameters=rope, original_max_position_embeddings=20)
    case.model = tiny.build(AutoModelForCausalLM, config, "nsa")
    case.model.config.fewkeys, cache = BUDGETS["nsa"], fewkeys.NSACache(config)
    for n in (10, length, 15):
        output = case.generate(case.tokens[:, :n], cache=cache, suppress_tokens=[0, 2])
        expected = [case.one_pass(output.sequences[:, : n + step])[:, -1] for step in range(4)]
        assert_close(list(output.logits), expected)
        assert output[CACHE_NAME] is cache and cache.get_seq_length() == n + 3


QUICK = {("gemma3_text", "nsa"), (HYBRID, "memory_sparse")}  # tracing takes seconds


@pytest.mark.parametrize(
    ("family", "mechanism"),
    [pytest.param(x, y, marks=() if (x, y) in QUICK else pytest.mark.outside) for x in FAMILIES for y in MECHANISMS],
)
def test_the_static_step_is_one_graph(family, mechanism):
    torch.compiler.reset()
    case, graphs = Case(family, mechanism), Graphs()
    case.model = copy.deepcopy(case.model)  # generate keeps the compiled step on the model
    for length in (LENGTH, 20):
        tokens = case.tokens[:, :length]
        case.assert_right(case.generate(tokens, cache_implementation="static", **graphs.as_option()), tokens)
    assert len(graphs) == 1
