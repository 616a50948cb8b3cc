"""generate keeps what a cache shares with the prompt, and reads the rest."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText, LlavaConfig

from fewkeys.compat import CACHE_NAME
from tests.contract.harness import noise, randomize
from tests.generation.models import WITHOUT_WINDOWS, assert_right, every_model, model_of, read, text
from tests.generation.support import addresses_of, generate, recorded_lengths, word_tokenizer
from tests.stock import families

LENGTH, NEW = 30, 3
DOCUMENT = text(LENGTH)
any_storage = pytest.mark.parametrize("capacity", [None, 64], ids=["growing", "static"])


def question(seed, document=DOCUMENT):
    """Each starts with another token."""
    return torch.cat([document, torch.full((len(document), 1), seed), text(4, seed, len(document))], 1)


def edited(tokens, column):
    tokens = tokens.clone()
    tokens[:, column] = tokens[:, column] % 60 + 1
    return tokens


def ask(model, cache, prompt, mask=None, embedded=False, **options):
    """Checks the answer, and returns how many of the prompt's tokens were read."""
    if embedded:
        options["inputs_embeds"] = model.get_input_embeddings()(prompt).detach()
    with recorded_lengths(model) as lengths:
        given = None if embedded else prompt
        output = generate(model, given, mask, cache=cache, max_new_tokens=NEW, disable_compile=True, **options)
    assert_right(model, output, prompt, mask)
    return sum(lengths) - (NEW - 1)


def reloaded(cache, model, folder, capacity=None):
    cache.save(folder / "cache")
    return type(cache).load(folder / "cache", model, capacity)


@every_model
@any_storage
def test_several_questions_read_only_themselves(kind, capacity, tmp_path):
    cache = read(model := model_of(kind), DOCUMENT, capacity)
    assert [ask(model, cache, question(seed)) for seed in (1, 2)] == [5, 5]
    assert ask(model, reloaded(cache, model, tmp_path, None if capacity else 64), question(3)) == 5


@every_model
@pytest.mark.parametrize("from_a_file", [False, True], ids=["memory", "file"])
def test_an_edited_document_is_read_again(kind, from_a_file, tmp_path):
    cache = read(model := model_of(kind), DOCUMENT)
    cache = reloaded(cache, model, tmp_path) if from_a_file else cache
    assert ask(model, cache, question(1, edited(DOCUMENT, 12))) == LENGTH + 5 - 12 * (kind in WITHOUT_WINDOWS)
    assert ask(model, cache, question(1, edited(DOCUMENT, 0))) == LENGTH + 5


@every_model
def test_a_chat_template_closes_the_document_where_the_question_goes(kind):
    model, tokenizer = model_of(kind), word_tokenizer()
    tokenizer.chat_template = "w1 {{ messages[0].content }} w2 w3 w4 w5"
    document = tokenizer.decode(DOCUMENT[0])

    def chat(content):
        return tokenizer.apply_chat_template([{"role": "user", "content": content}], return_tensors="pt").input_ids

    cache = read(model, chat(document))
    first, *later = (ask(model, cache, chat(f"{document} w{word}")) for word in (7, 8, 9))
    assert first == (5 if kind in WITHOUT_WINDOWS else LENGTH + 6)
    assert later == [5, 5]


@every_model
def test_a_long_document_that_came_with_its_first_question_is_not_read_again(kind):
    model, document = model_of(kind, max_position_embeddings=1024), text(520)
    cache = model.cache_class(model.config)
    counts = [ask(model, cache, question(seed, document)) for seed in (1, 2, 3)]
    assert counts == [525, 5 if kind in WITHOUT_WINDOWS else 256, 5]


def test_a_long_prompt_is_split_for_a_snapshot_only_where_that_cannot_show():
    model, prompt = model_of("nsa"), text(520)
    with recorded_lengths(model) as lengths:
        generate(model, prompt, max_new_tokens=1)
    output = generate(model, prompt, cache=model.cache_class(model.config), max_new_tokens=1, output_hidden_states=True)
    assert lengths == [520] and output.hidden_states[0][-1].shape[1] == 520


@torch.no_grad()
def test_another_image_behind_the_same_tokens_is_read_again():
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    config = LlavaConfig(
        text_config=families.tiny_config("llama", num_hidden_layers=2, eos_token_id=None),
        vision_config=vision | dict(model_type="clip_vision_model", image_size=8, patch_size=4),
        image_token_id=90,
    )
    config.fewkeys = dict(families.BUDGETS["nsa"])
    model = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="nsa")).double().eval()
    document, cache = DOCUMENT.index_fill(1, torch.arange(10, 14), 90), model.cache_class(model.config)
    for seed, image, n_read in [(1, "cat", LENGTH + 5), (2, "cat", 5), (2, "dog", LENGTH + 5 - 10)]:
        options = dict(pixel_values=noise(image, 1, 3, 8, 8).double(), max_new_tokens=1)
        with recorded_lengths(SimpleNamespace(model=model.get_decoder())) as lengths:
            output = generate(model, question(seed, document), cache=cache, **options)
        expected = model(question(seed, document), pixel_values=options["pixel_values"], use_cache=False).logits
        torch.testing.assert_close(output.logits[0], expected[:, -1].float())
        assert lengths == [n_read]


@every_model
def test_an_answer_may_be_dropped_edited_or_asked_for_again(kind):
    model = model_of(kind)
    first = generate(model, DOCUMENT, max_new_tokens=8)
    cache = first[CACHE_NAME]
    assert ask(model, cache, edited(first.sequences, LENGTH + 2)) == (6 if kind in WITHOUT_WINDOWS else 8)
    assert [ask(model, cache, DOCUMENT) for _ in range(2)][-1] == 1
    assert ask(model, cache, DOCUMENT[:, :20]) == (1 if kind in WITHOUT_WINDOWS else 20)


@every_model
def test_rows_are_found_by_their_tokens(kind):
    model, documents = model_of(kind), text(LENGTH, rows=3)
    cache = read(model, documents)
    assert ask(model, cache, question(1, documents[[2, 0, 0, 1]])) == 5
    assert ask(model, cache, question(2, documents[1:2])) == 5


@every_model
def test_another_mask_is_read_again(kind):
    model, prompt = model_of(kind), question(1, text(LENGTH, rows=2))
    cache, mask = read(model, prompt[:, :LENGTH]), (torch.arange(LENGTH + 5) >= torch.tensor([[0], [3]])).long()
    assert ask(model, cache, prompt, mask) == LENGTH + 5
    assert ask(model, cache, prompt, torch.ones_like(mask)) == LENGTH + 5


@every_model
@any_storage
def test_beams_start_from_one_row_and_leave_a_cache_that_serves(kind, capacity):
    cache = read(model := model_of(kind), DOCUMENT, capacity)
    options = dict(num_beams=3, output_scores=True, max_new_tokens=NEW, disable_compile=True)
    with recorded_lengths(model) as lengths:
        beams = generate(model, question(1), cache=cache, **options)
    expected = generate(model, question(1), use_cache=False, **options)
    assert lengths[0] == 5 and torch.equal(beams.sequences, expected.sequences)
    torch.testing.assert_close(beams.sequences_scores, expected.sequences_scores)
    assert ask(model, cache, question(2)) == 5


@every_model
def test_embeddings_and_ids_meet_in_one_cache(kind):
    model = model_of(kind)
    cache = read(model, None, inputs_embeds=model.get_input_embeddings()(DOCUMENT))
    assert [ask(model, cache, question(n), embedded=embedded) for n, embedded in [(1, True), (2, False)]] == [5, 5]
    assert ask(model, cache, question(1, edited(DOCUMENT, 12)), embedded=True) > LENGTH - 12
    assert ask(model, read(model, DOCUMENT), question(1), embedded=True) == 5


def test_padding_of_embeddings_hides_nothing_in_another_prompt():
    model, mask = model_of("nsa"), (torch.arange(LENGTH) >= 4)[None]
    cache = read(model, None, inputs_embeds=model.get_input_embeddings()(text(LENGTH, 9)), attention_mask=mask)
    assert ask(model, cache, question(1)) == LENGTH + 5


@every_model
@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
def test_drafts_follow_the_prompt_and_not_the_cache(kind, drafter):
    cache = read(model := model_of(kind), DOCUMENT)
    options = {"prompt_lookup_num_tokens": 3} if drafter == "lookup" else {"assistant_model": model_of(kind)}
    counts = []
    for prompt in [question(1), question(2), question(1, edited(DOCUMENT, 12))]:
        with recorded_lengths(model) as lengths:
            output = generate(model, prompt, cache=cache, max_new_tokens=4, **options)
        assert_right(model, output, prompt)
        counts.append(lengths[0])
    assert max(counts[:2]) <= 5 + 3 < counts[2]


def test_another_question_moves_no_keys():
    cache = read(model := model_of("llama-nsa"), DOCUMENT)
    ask(model, cache, question(1))
    before = addresses_of(cache)[1, "keys"]
    ask(model, cache, question(2))
    assert addresses_of(cache)[1, "keys"] == before


@pytest.mark.parametrize("kind", ["memory_sparse", "llama-memory_sparse"])
def test_a_static_cache_keeps_no_more_picks_than_tokens(kind):
    model = model_of(kind)
    model.config.fewkeys = {"sparse_topk": 10**9}
    assert ask(model, cache := read(model, DOCUMENT, 64), question(1)) == 5
    assert cache.get_indices(0).shape[2] <= 64
