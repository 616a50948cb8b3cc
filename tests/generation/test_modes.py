"""Every way of calling generate sees the logits of one pass."""

from threading import Thread

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TextIteratorStreamer, pipeline

from fewkeys.compat import CACHE_NAME
from tests.contract.cases import BACKBONE
from tests.contract.harness import logits_of, new_cache, random_model, randomize
from tests.generation.support import (
    NEW,
    PROMPT,
    assert_matches_one_pass,
    every_mechanism,
    extended,
    filled_cache,
    generate,
    prompts,
    recorded_lengths,
    word_tokenizer,
)

pytestmark = every_mechanism
either_storage = pytest.mark.parametrize(
    "storage", [{}, dict(cache_implementation="static", disable_compile=True)], ids=["growing", "static"]
)


def drafting(assistant):
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=4)
    return assistant


def llama(runtime):
    return randomize(LlamaForCausalLM(LlamaConfig(**BACKBONE))).to(runtime.device, runtime.dtype).eval()


@either_storage
def test_greedy(case, fast, storage):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3, PROMPT - 1)
    output = generate(model, tokens, mask, **storage)
    assert_matches_one_pass(model, fast, output, mask)
    assert type(output[CACHE_NAME]) is type(new_cache(model))
    assert output[CACHE_NAME].is_compileable == bool(storage)


def test_sampling_several_sequences(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    output = generate(model, tokens, mask, do_sample=True, top_k=20, num_return_sequences=3)
    assert len(output.sequences.unique(dim=0)) == 6
    assert_matches_one_pass(model, fast, output, mask.repeat_interleave(3, 0))


@either_storage
def test_a_beams_score_is_its_log_probability(case, fast, storage):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    output = generate(model, tokens, mask, num_beams=3, num_return_sequences=3, output_scores=True, **storage)
    sequences = output.sequences
    logits = logits_of(model, sequences, attention_mask=extended(mask.repeat_interleave(3, 0), sequences))
    expected = logits[:, PROMPT - 1 : -1].log_softmax(2).gather(2, sequences[:, PROMPT:, None]).mean((1, 2))
    fast.assert_close(output.sequences_scores, expected, dtype=torch.float32)


@either_storage
def test_prompt_lookup(case, fast, storage):
    model = random_model(case, fast)
    tokens = torch.arange(BACKBONE["vocab_size"], device=fast.device)[None]  # so every token has a draft
    with recorded_lengths(model) as lengths:
        output = generate(model, tokens, torch.ones_like(tokens), prompt_lookup_num_tokens=7, **storage)
    assert max(lengths[1:]) == 8
    assert_matches_one_pass(model, fast, output, torch.ones_like(tokens))


@pytest.mark.parametrize("do_sample", [False, True], ids=["greedy", "sampled"])
def test_as_the_target_of_a_stock_assistant(case, fast, do_sample):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 2)
    output = generate(model, tokens, mask, assistant_model=drafting(llama(fast)), do_sample=do_sample)
    assert_matches_one_pass(model, fast, output, mask)


def test_as_the_assistant_of_a_stock_model(case, fast):
    """A target hides its assistant's mistakes, so each round of drafts is compared with one pass."""
    target, assistant, (tokens, mask) = llama(fast), drafting(random_model(case, fast)), prompts(fast, 0)
    draft, rounds = assistant.generate, []

    def checked_draft(**options):
        output = draft(**options)
        assert_matches_one_pass(assistant, fast, output, torch.ones_like(options["input_ids"]))
        rounds.append(output)
        return output

    assistant.generate = checked_draft
    tokens[0, tokens[0] == 0] = 1
    output = generate(target, tokens, mask, assistant_model=assistant)
    assert len(rounds) > 2
    assert torch.equal(output.sequences, generate(target, tokens, mask).sequences)


def test_a_model_accepts_all_of_its_own_drafts(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 2)
    with recorded_lengths(model) as lengths:
        output = generate(model, tokens, mask, assistant_model=drafting(random_model(case, fast)), max_new_tokens=10)
    assert lengths == [PROMPT + 4, 5]
    assert_matches_one_pass(model, fast, output, mask)


@pytest.mark.parametrize("cached", [0, 9])
def test_chunked_prefill(case, fast, cached):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 8)
    cache = filled_cache(model, tokens, mask, cached) if cached else None
    with recorded_lengths(model) as lengths:
        output = generate(model, tokens, mask, prefill_chunk_size=7, cache=cache)
    assert lengths == ([5, 7, 1] if cached else [7, 7, 7, 1]) + [1] * (NEW - 1)
    assert_matches_one_pass(model, fast, output, mask)


@pytest.mark.parametrize(
    "options",
    [{}, dict(prefill_chunk_size=7), dict(cache_implementation="static", disable_compile=True)],
    ids=["whole", "chunked", "static"],
)
def test_inputs_embeds(case, fast, options):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    output = generate(model, None, mask, inputs_embeds=model.get_input_embeddings()(tokens), **options)
    assert_matches_one_pass(model, fast, output, mask, torch.cat([tokens, output.sequences], 1))


def test_beams_are_sampled_alike_from_ids_from_embeddings_and_without_a_cache(case, fast):
    model, (tokens, mask), outputs = random_model(case, fast), prompts(fast, 0, 3), []
    mask[0, 7:9] = 0
    embeddings = model.get_input_embeddings()(tokens).detach()
    for inputs in [dict(inputs=tokens, use_cache=False), dict(inputs=tokens), dict(inputs_embeds=embeddings)]:
        torch.manual_seed(0)
        options = dict(attention_mask=mask, num_beams=2, do_sample=True, max_new_tokens=3, pad_token_id=0)
        outputs.append(model.generate(**inputs, **options)[:, -3:].tolist())
    assert outputs[0] == outputs[1] == outputs[2]


def test_without_a_prompt(case, fast):
    output = generate(model := random_model(case, fast), bos_token_id=1)
    assert_matches_one_pass(model, fast, output, torch.ones_like(output.sequences[:, :1]))


def test_guidance_keeps_a_second_cache(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    output = generate(model, tokens, mask, guidance_scale=2.0, output_scores=True)
    fed = output.sequences[:, :-1]
    prompted, unprompted = logits_of(model, fed)[:, PROMPT - 1 :], logits_of(model, fed[:, PROMPT - 1 :])
    expected = 2 * prompted.log_softmax(2) - unprompted.log_softmax(2)
    fast.assert_close(torch.stack(output.scores, 1), expected, dtype=torch.float32)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_in_the_middle_of_checkpointed_training(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    model.gradient_checkpointing_enable()
    output = generate(model.train(), tokens, mask)
    assert_matches_one_pass(model.eval(), fast, output, mask)


def test_hidden_states(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    output = generate(model, tokens, mask, output_hidden_states=True)
    expected = model(output.sequences[:, :-1], output_hidden_states=True).hidden_states
    assert len(expected) == model.config.num_hidden_layers + 1
    for steps, whole in zip(zip(*output.hidden_states, strict=True), expected, strict=True):
        fast.assert_close(torch.cat(steps, 1), whole)


def test_a_streamer_in_another_thread(case, fast):
    model, tokenizer, (tokens, mask) = random_model(case, fast), word_tokenizer(), prompts(fast, 0)
    streamer, outputs = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120), []
    thread = Thread(target=lambda: outputs.append(generate(model, tokens, mask, streamer=streamer)))
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == tokenizer.decode(outputs[0].sequences[0, PROMPT:])
    assert_matches_one_pass(model, fast, outputs[0], mask)


def test_the_text_generation_pipeline(case, fast):
    model, tokenizer, (tokens, mask) = random_model(case, fast), word_tokenizer(), prompts(fast, 0, 5)
    tokens, seen = tokens.clamp(min=1) * mask, []

    def watch(_, scores):
        seen.append(scores)
        return scores

    writer = pipeline("text-generation", model, tokenizer=tokenizer, device=fast.device, batch_size=2)
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    results = writer(texts, max_new_tokens=NEW, do_sample=False, return_full_text=False, logits_processor=[watch])
    expected = generate(model, tokens, mask)
    fast.assert_close(torch.stack(seen), torch.stack(expected.logits), dtype=torch.float32)
    assert [result[0]["generated_text"] for result in results] == tokenizer.batch_decode(
        expected.sequences[:, PROMPT:], skip_special_tokens=True
    )
