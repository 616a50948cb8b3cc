"""Parameters never learn."""

import torch

from tests.contract.cases import every_case, main_cases
from tests.contract.harness import model_gradients, new_model, random_model, random_tokens

ROUNDING_NOISE = 1e-12


@every_case
def test_every_parameter_of_a_new_model_learns(case, runtime):
    model, tokens = new_model(case, runtime).train(), random_tokens(runtime)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    unmoved, losses = {name for name, _ in model.named_parameters()}, []
    for _ in range(3):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        for name, parameter in model.named_parameters():
            assert parameter.grad is not None and parameter.grad.isfinite().all(), name
            if parameter.grad.abs().max() > ROUNDING_NOISE:
                unmoved.discard(name)
        optimizer.step()
        losses.append(loss.item())
    assert not unmoved
    assert losses[-1] < losses[0]


@main_cases
def test_two_accumulated_batches_equal_one_large_one(case, runtime):
    if case.mechanism == "mosrah":
        case = case.but(router_aux_loss_coef=1.0)
    model, tokens = random_model(case, runtime).train(), random_tokens(runtime, rows=3)
    mask = torch.ones_like(tokens)
    mask[0, 12:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[2, :9] = -100
    count = (labels[:, 1:] != -100).sum()

    def loss_of(rows, **options):
        return model(tokens[rows], attention_mask=mask[rows], labels=labels[rows], use_cache=False, **options).loss

    large = loss_of([0, 1, 2])
    accumulated = loss_of([0], num_items_in_batch=count) + loss_of([1, 2], num_items_in_batch=count)
    runtime.assert_close(accumulated, large, dtype=torch.float32)
    runtime.assert_all_close(model_gradients(accumulated, model), model_gradients(large, model), dtype=torch.float32)
