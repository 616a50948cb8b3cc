"""Builds the models of the table and runs them, or the reference, in the ways that tests compare."""

import zlib
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.contract.cases import BACKBONE, CLASSES, LENGTH
from tests.reference import reference_forward

MECHANISM_OF = {config_class: mechanism for mechanism, (config_class, _) in CLASSES.items()}


def noise(name, *shape):
    """Normal values that depend only on the name and shape, and are the same in float32 and float64."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def new_model(case, runtime):
    """A model as a user gets it, in eval mode."""
    if case.fields.get("ternary_projections") and runtime.dtype != torch.float64:
        pytest.skip("below float64, rounding decides 8-bit activations")
    if case.fields.get("attention_dropout") and runtime.backend in ("triton", "llvm"):
        pytest.skip("the kernels have no dropout")
    torch.manual_seed(0)
    if runtime.backend == "eager":
        model = AutoModelForCausalLM.from_config(case.config(), attn_implementation="eager", dtype=runtime.dtype)
    else:
        config = case.but(attention_backend=runtime.backend).config()
        model = AutoModelForCausalLM.from_config(config, dtype=runtime.dtype)
    return model.to(runtime.device).eval()


@torch.no_grad()
def randomize(module):
    """Give every parameter a value that matters, or a gate at zero would hide its branch."""
    for name, parameter in module.named_parameters():
        values = noise(name, *parameter.shape)
        if "norm" in name:
            values = 1 + 0.2 * values
        elif parameter.ndim == 1:
            values = 0.5 * values
        elif not any(table in name for table in ("embed_tokens", "memory_keys", "memory_values")):
            values = values * parameter.shape[1] ** -0.5
        parameter.copy_(values)
    return module


def random_model(case, runtime):
    return randomize(new_model(case, runtime))


def new_cache(model, **options):
    return CLASSES[MECHANISM_OF[type(model.config)]][1](model.config, **options)


def random_tokens(runtime, rows=1, length=LENGTH, seed=0):
    """Longer and taller draws extend shorter ones, so tests meet the same few near ties again and not new ones."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(BACKBONE["vocab_size"], (8, 512), generator=generator)[:rows, :length].to(runtime.device)


@torch.no_grad()
def logits_of(model, tokens, **inputs):
    return model(tokens, use_cache=False, **inputs).logits


@torch.no_grad()
def cached_logits(model, tokens, cache, edges, attention_mask=None, position_ids=None):
    """Feed the columns between each pair of edges in turn."""
    chunks = []
    for start, stop in pairwise(edges):
        output = model(
            tokens[:, start:stop],
            attention_mask=None if attention_mask is None else attention_mask[:, :stop],
            position_ids=None if position_ids is None else position_ids[:, start:stop],
            past_key_values=cache,
            use_cache=True,
        )
        assert cache.get_seq_length() == stop
        chunks.append(output.logits)
    return torch.cat(chunks, 1)


def probe(logits, aux_loss=None):
    """A scalar that every output moves. The language-model loss would do, but transformers takes it in float32."""
    total = (logits.double() * noise("probe", *logits.shape).to(logits.device)).sum()
    return total if aux_loss is None else total + 10 * aux_loss


def gradients(loss, parameters):
    for parameter in parameters.values():
        parameter.grad = None
    loss.backward()
    return {name: torch.zeros_like(value) if value.grad is None else value.grad for name, value in parameters.items()}


def model_gradients(loss, model):
    return gradients(loss, dict(model.named_parameters()))


def run_reference(model, document, positions=None):
    """The reference's logits and auxiliary loss for one document, and its own copy of the parameters."""
    parameters = {name: value.detach().cpu().double().requires_grad_() for name, value in model.named_parameters()}
    mechanism = MECHANISM_OF[type(model.config)]
    return *reference_forward(mechanism, model.config, parameters, document.cpu(), positions), parameters


def assert_matches_reference(model, runtime, document):
    expected, expected_aux_loss, parameters = run_reference(model, document)
    output = model(document[None], use_cache=False)
    runtime.assert_close(output.logits[0], expected, f"logits of {len(document)} tokens")
    if expected_aux_loss is not None:
        runtime.assert_close(output.aux_loss, expected_aux_loss, f"auxiliary loss of {len(document)} tokens")
    runtime.assert_all_close(
        model_gradients(probe(output.logits[0], output.get("aux_loss")), model),
        gradients(probe(expected, expected_aux_loss), parameters),
    )
