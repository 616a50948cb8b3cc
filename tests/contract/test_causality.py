"""The future leaks in. Logits are compared, since gradient checks miss leaks through indices."""

import pytest
import torch

from tests.contract.cases import BLOCK, LENGTH, every_case, main_cases
from tests.contract.harness import logits_of, random_model, random_tokens

CUTS = [1, BLOCK - 1, BLOCK, BLOCK + 1, 18, 24, LENGTH - 1]


def futures_replaced(runtime):
    """One row per cut: the same tokens up to it, and different ones from there on."""
    tokens = random_tokens(runtime)
    past = torch.arange(LENGTH, device=runtime.device) < torch.tensor(CUTS, device=runtime.device)[:, None]
    return tokens, torch.where(past, tokens, random_tokens(runtime, seed=1))


@every_case
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_replacing_the_future_leaves_the_past(case, runtime, training):
    model = random_model(case, runtime).train(training)
    tokens, edited = futures_replaced(runtime)
    with torch.set_grad_enabled(training):
        expected, logits = model(tokens, use_cache=False).logits[0], model(edited, use_cache=False).logits
    for row, cut in enumerate(CUTS):
        runtime.assert_close(logits[row, :cut], expected[:cut], f"replaced from {cut}")
        assert (logits[row, cut:] - expected[cut:]).abs().max() > 0.01


@every_case
def test_cutting_the_future_leaves_the_past(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    expected = logits_of(model, tokens)
    for cut in CUTS:
        runtime.assert_close(logits_of(model, tokens[:, :cut]), expected[:, :cut], f"cut at {cut}")


@main_cases
def test_left_padding_opens_no_way_to_the_future(case, runtime):
    model = random_model(case, runtime)
    tokens, edited = futures_replaced(runtime)
    pads = BLOCK - 1
    mask = torch.nn.functional.pad(torch.ones_like(edited), (pads, 0))
    logits = logits_of(model, torch.nn.functional.pad(edited, (pads, 0)), attention_mask=mask)[:, pads:]
    expected = logits_of(model, tokens)[0]
    for row, cut in enumerate(CUTS):
        runtime.assert_close(logits[row, :cut], expected[:cut], f"replaced from {cut}")
