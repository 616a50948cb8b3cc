"""Checks each of transformers' language models under our names.

`python -m tests.stock.sweep [-v] [families]` lists the outcomes, with tracebacks if `-v`. With `--write`, it puts them
into the manual.
"""

import argparse
import copy
import re
import tempfile
import textwrap
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto
from transformers.utils import logging

import fewkeys
from fewkeys.compat import CACHE_NAME
from tests.cache.test_int8 import RoundingCache
from tests.stock.families import BUDGETS
from tests.stock.tiny import build, tiny_config

AUTO_CLASSES = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, AutoModelForImageTextToText),
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM),
}
FAMILIES = sorted(name for name in AUTO_CLASSES if not name.startswith("fewkeys"))
CACHES = {"nsa": fewkeys.NSACache, "memory_sparse": fewkeys.IndexCache}
SERVED, OWN_CACHE, UNTESTED = "Served", "Served, with the family's own cache", "Not tested"
PAGE = Path(__file__).parents[2] / "docs/families.md"

TOKENS = torch.randint(3, 90, (2, 37), generator=torch.Generator().manual_seed(0))
COLUMNS = torch.arange(37)
LEFT_PADDED = (torch.tensor([[5], [0]]) <= COLUMNS).long()


@torch.no_grad()
def logits(model, tokens=TOKENS, **inputs):
    return model(input_ids=tokens, **inputs).logits


def generate(model, tokens=TOKENS, mask=LEFT_PADDED, **options):
    fixed = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    fixed |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(input_ids=tokens, attention_mask=mask, **fixed | options)


def is_close(actual, expected):
    actual, expected = (torch.stack(x.logits) if hasattr(x, "logits") else x for x in (actual, expected))
    return (actual - expected).abs().max() < 1e-3 * expected.abs().max().clamp(max=1)


def eager_model(family, verbose=False, **changes):
    """The config and its model, or None if transformers itself cannot run the family at these sizes."""
    try:
        config = tiny_config(family, **changes)
        with torch.device("meta"):
            assert AUTO_CLASSES[family].from_config(copy.deepcopy(config)).num_parameters() < 2e7, "too large"
        model = build(AUTO_CLASSES[family], config)
        assert logits(model).isfinite().all() and generate(model).logits
        return config, model
    except Exception:
        if verbose:
            traceback.print_exc(-2)
        return None


def cause_of(error):
    """Of a refusal. Any other error is a failure."""
    start = "Sparse attention cannot serve this model: it "
    if not str(error).startswith(start):
        raise error
    return "Refused: it " + str(error).removeprefix(start).partition(". ")[0]


def outcome(family, verbose=False):
    """The family's heading in the manual. Raises unless it is refused, or right in every way that it is tried."""
    if not (built := eager_model(family, verbose)):
        return outcome_at_full_size(family)
    result = check(family, *built)
    if "sliding_window" in vars(config := built[0]) and not result.startswith("Refused"):  # checkpoints have both
        switch = {"use_sliding_window": True} if "use_sliding_window" in vars(config) else {}
        if other := eager_model(family, sliding_window=None if config.sliding_window else 11, **switch):
            check(family, *other, briefly=True)
    return result


def outcome_at_full_size(family):
    """Without weights, only a refusal at load can show."""
    for name in ("nsa", "eager"):
        try:
            with torch.device("meta"):
                AUTO_CLASSES[family].from_config(AutoConfig.for_model(family), attn_implementation=name)
        except Exception as error:
            if "Sparse attention" in str(error):
                return cause_of(error)
        else:
            assert name == "nsa", "it loads with eager attention, and fails with ours"
            break
    return UNTESTED


def check(family, config, source, briefly=False):
    try:
        model = build(AUTO_CLASSES[family], config, "nsa")
        model.load_state_dict(source.state_dict())
        logits(model, use_cache=False)
        dense = generate(model)
    except ValueError as error:
        return cause_of(error)
    references = [source]
    if source._supports_sdpa:  # it differs from eager at padding, which recurrent layers may pass on
        references.append(build(AUTO_CLASSES[family], config, "sdpa"))
        references[1].load_state_dict(source.state_dict())
    assert any(is_close(dense, generate(x)) for x in references), "generate"
    check_equals_dense(model, references)
    has_ours = isinstance(dense.get(CACHE_NAME), fewkeys.NSACache)
    caches_exactly = is_close(generate(source), generate(source, use_cache=False))
    for mechanism, cache_class in CACHES.items():
        model.config.fewkeys = None
        model.set_attn_implementation(mechanism)
        assert is_close(generate(model), dense), mechanism
        model.config.fewkeys = BUDGETS[mechanism]
        sparse = generate(model)
        # A window that was switched on may slide in every layer, whatever their types say.
        if not (all(cache_class(model.config).config.dense_windows) or (briefly and config.sliding_window)):
            assert (torch.stack(sparse.logits) - torch.stack(dense.logits)).abs().max() > 1e-4, "silently dense"
        assert not caches_exactly or is_close(sparse, generate(model, use_cache=False)), "without a cache"
        if has_ours and mechanism == "nsa" and not briefly:
            check_cache(model, source, dense, sparse)
    if not briefly:
        check_int8(model, source, dense)
    return SERVED if has_ours else OWN_CACHE


def check_int8(model, source, dense):
    """Under a budget that covers the input."""
    model.config.fewkeys = {"cache_dtype": "int8"}
    try:
        ours = generate(model).logits[0]
    except ValueError as refusal:
        assert "cache_dtype" in str(refusal), refusal
        return
    error = (ours - dense.logits[0]).abs().mean()
    assert error > 0, "int8 is ignored"
    if not error < 0.1 * dense.logits[0].std():  # very sharp attention, so the source must move alike with rounded keys
        rounded = generate(source, **{CACHE_NAME: RoundingCache(config=source.config)}).logits[0]
        assert (ours - rounded).abs().mean() < 0.1 * error, "int8"


def check_equals_dense(model, references):
    """While the budget covers the input."""
    source, lengths = references[0], [14, 23]
    mask = torch.stack([(COLUMNS >= 5) & (COLUMNS < 33), (COLUMNS < 9) | (COLUMNS >= 13)])
    positions = torch.cat([torch.arange(n) for n in lengths]).repeat(2, 1)
    parts = zip(TOKENS.split(lengths, 1), positions.split(lengths, 1), strict=True)
    separate = torch.cat([logits(source, tokens, position_ids=x.contiguous()) for tokens, x in parts], 1)
    plain, padded = logits(source), [logits(x, attention_mask=mask.long())[mask] for x in references]
    for use_cache in (False, True):
        assert is_close(logits(model, use_cache=use_cache), plain), "plain"
        ours = logits(model, attention_mask=mask.long(), use_cache=use_cache)[mask]
        assert any(is_close(ours, x) for x in padded), "padded"
        packed = {"position_ids": positions, "use_cache": use_cache}
        ours = logits(model, **packed)
        assert is_close(ours, separate) or is_close(ours, logits(source, **packed)), "packed"


def check_cache(model, source, dense, sparse):
    """Under a budget far below the length."""
    assert is_close(generate(model, cache_implementation="static"), sparse), "static"
    assert is_close(generate(model, dense_prompt=True).logits[0], dense.logits[0]), "dense_prompt"
    cache, edited = fewkeys.NSACache(model.config), TOKENS.where(COLUMNS != 30, 5)
    generate(model, TOKENS[:, :25], LEFT_PADDED[:, :25], max_new_tokens=1, min_new_tokens=1, **{CACHE_NAME: cache})
    assert is_close(generate(model, edited, **{CACHE_NAME: cache}), generate(model, edited)), "continued"
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):  # which is slow on a busy disk
        cache.save(f"{folder}/cache")
        cache = fewkeys.NSACache.load(f"{folder}/cache", model)
    assert is_close(generate(model, **{CACHE_NAME: cache}), sparse), "loaded, after an edit"
    if not is_close(generate(model, num_beams=2, **{CACHE_NAME: cache}), generate(model, num_beams=2)):
        # transformers 5.17 gives HunYuan-VL's beams each other's positions, under eager attention too.
        assert not is_close(*(generate(source, num_beams=2, use_cache=x) for x in (False, True))), "beams"
    row = TOKENS[:1, :12].repeat(1, 3), LEFT_PADDED[1:, :36]
    try:
        drafted = generate(model, *row, prompt_lookup_num_tokens=3)
    except Exception as error:
        if "forget their state" not in str(error):
            with pytest.raises(type(error)):  # transformers itself cannot draft for some hybrids
                generate(source, *row, prompt_lookup_num_tokens=3)
    else:
        assert is_close(drafted, generate(model, *row)), "prompt lookup"


def listed():
    """The manual's heading for each family."""
    sections = (section.partition("\n") for section in PAGE.read_text().split("\n## ")[1:])
    return {name: heading for heading, _, body in sections for name in body.replace(",", " ").replace("`", "").split()}


def write(outcomes):
    page = re.sub(r"(?<=transformers )[\d.]+", transformers.__version__, PAGE.read_text().partition("\n## ")[0])
    for heading in sorted(set(outcomes.values()), key=lambda x: (["Ser", "Ref", "Not"].index(x[:3]), x)):
        names = ", ".join(f"`{name}`" for name, x in outcomes.items() if x == heading)
        page += f"\n## {heading}\n\n{textwrap.fill(names, 120, break_on_hyphens=False)}\n"
    PAGE.write_text(page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("-v", action="store_true")
    parser.add_argument("--write", action="store_true")
    options, outcomes = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    logging.set_verbosity_error()
    for family in filter(AUTO_CLASSES.get, options.families):
        try:
            outcomes[family] = outcome(family, options.v)
            print(family, outcomes[family], sep=": ", flush=True)
        except (Exception, pytest.fail.Exception) as error:
            print(family, "FAILED", repr(error)[:200], sep=": ", flush=True)
            if options.v:
                traceback.print_exc(-4)
    if options.write:
        write(dict(sorted((({} if options.families == FAMILIES else listed()) | outcomes).items())))


if __name__ == "__main__":
    main()
