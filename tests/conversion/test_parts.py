import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fewkeys.conversion.regression import Regression
from fewkeys.conversion.samples import with_jumps, with_repeats
from fewkeys.utils import distillation
from fewkeys.utils.distillation import distillation_loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_distillation_loss_and_its_gradient_are_torchs(monkeypatch):
    monkeypatch.setattr(distillation, "_CPU_CHUNK", 3 * 11)
    student, teacher = (torch.randn(2, 7, 11, dtype=torch.float64, requires_grad=True) for _ in range(2))
    teacher.data[:, :, 4] = -torch.inf
    loss = distillation_loss(student, teacher)
    expected = F.kl_div(student.log_softmax(2), teacher.detach().softmax(2), reduction="sum")
    torch.testing.assert_close(loss, expected)
    loss.backward()
    torch.testing.assert_close(student.grad, torch.autograd.grad(expected, student)[0])
    assert teacher.grad is None


def test_regression_recovers_a_map_and_does_not_fit_noise():
    matrix, exact, noisy = torch.randn(20, 3), Regression(), Regression()
    for x in torch.randn(4, 30, 20):
        exact.add(x, x @ matrix, torch.rand(30, 1) + 0.5)
        noisy.add(x, torch.randn(30, 3))
    torch.testing.assert_close(exact.solve(), matrix, rtol=0, atol=2e-3)
    assert noisy.solve().std() < 0.5 * 120**-0.5  # of what plain least squares would leave


@settings(max_examples=30)
@given(length=st.integers(16, 600), spare=st.integers(0, 9000))
def test_positions_rise_from_zero_and_reach_far(length, spare):
    positions = with_jumps(length, length + spare)
    assert positions[0] == 0 and (positions.diff() > 0).all()
    assert positions[-1] + 1 == min(length + spare, 8 * length)


def test_repeats_change_only_a_few_spans_and_not_the_start():
    passage = torch.arange(1000, 2024)
    tokens = with_repeats(passage, 50)
    assert torch.equal(passage, torch.arange(1000, 2024)) and torch.equal(tokens[:16], passage[:16])
    spans, counts = tokens.view(-1, 16).unique(dim=0, return_counts=True)
    assert (counts == 2).sum() == 8 and (spans[counts == 2] < 50).all(1).sum() == 4
    assert (tokens != passage).sum() == 12 * 16
