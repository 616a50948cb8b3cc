"""Cached decoding as generate() drives it. Its logits and scores are float32, whatever the model's type."""

import torch

from fewkeys.compat import CACHE_NAME
from tests.contract.cases import every_mechanism, main_cases
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens

PROMPT = 22
PADS = [0, 3, PROMPT - 1]


def generate(model, tokens, mask=None, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    output = model.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=5,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences, torch.stack(output.logits, 1)


def left_padded(runtime):
    tokens = random_tokens(runtime, rows=len(PADS), length=PROMPT)
    return tokens, (torch.arange(PROMPT) >= torch.tensor(PADS)[:, None]).long().to(runtime.device)


def assert_same_generation(runtime, actual, expected):
    assert torch.equal(actual[0], expected[0])
    runtime.assert_close(actual[1], expected[1], dtype=torch.float32)


@main_cases
def test_a_left_padded_batch_generates_what_each_prompt_would_alone(case, runtime):
    model = random_model(case, runtime)
    sequences, logits = generate(model, *left_padded(runtime))
    for row, pads in enumerate(PADS):
        alone = logits_of(model, sequences[row : row + 1, pads:-1])[0, PROMPT - pads - 1 :]
        runtime.assert_close(logits[row], alone, f"{pads} pads", dtype=torch.float32)
    assert_same_generation(runtime, generate(model, *left_padded(runtime), use_cache=False), (sequences, logits))


@main_cases
def test_beams_match_with_and_without_a_cache(case, runtime):
    model, inputs = random_model(case, runtime), left_padded(runtime)
    beams = dict(num_beams=3, num_return_sequences=2)
    expected = generate(model, *inputs, use_cache=False, **beams)
    assert_same_generation(runtime, generate(model, *inputs, **beams), expected)


@main_cases
def test_assisted_decoding_changes_nothing(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime, length=PROMPT)
    assistant = random_model(case.but(intermediate_size=8), runtime)  # It guesses wrong, so both caches are cropped.
    assistant.generation_config.assistant_confidence_threshold = 0.0
    assert_same_generation(runtime, generate(model, tokens, assistant_model=assistant), generate(model, tokens))


@every_mechanism
def test_generation_continues_from_a_prefilled_cache(case, runtime):
    model, (tokens, mask) = random_model(case, runtime), left_padded(runtime)
    cache = new_cache(model)
    cached_logits(model, tokens, cache, [0, 13], mask)
    assert_same_generation(runtime, generate(model, tokens, mask, **{CACHE_NAME: cache}), generate(model, tokens, mask))
