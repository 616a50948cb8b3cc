"""The tiled back end is really sparse, forward and backward. Sizes are counted, so nothing here depends on a clock."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fewkeys.ops.layout import Layout
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.types import Blocks
from tests.contract.cases import BACKBONE, wide_cases
from tests.contract.harness import new_model
from tests.contract.runtimes import Runtime

TILED = Runtime("tiled", torch.float32, "cpu")
LENGTH = 4096


class Results(TorchDispatchMode):
    """The elements in each operator's result. Views are left out, since they take no memory."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.sizes += [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


@wide_cases
def test_no_tensor_comes_near_length_by_length(case):
    model = new_model(case, TILED).train()
    tokens = torch.randint(BACKBONE["vocab_size"], (1, LENGTH))
    with Results() as results:  # one pad, so that the model needs a mask
        model(tokens, attention_mask=torch.arange(LENGTH)[None] > 0, labels=tokens).loss.backward()
    assert max(results.sizes) < LENGTH**2 / 2


def work(length, block):
    """Of attention over a window, or over four blocks from all over the past."""
    q, k, v = (torch.randn(1, heads, length, 16, requires_grad=True) for heads in (4, 2, 2))
    layout, ops = Layout.without_past(torch.ones(1, length, dtype=torch.bool), None), Primitives("tiled", q)
    newest = (torch.arange(length) // (block or 1))[:, None]
    ids = (newest // 4 * torch.arange(4) + torch.arange(4)).int().expand(1, 2, -1, -1)
    with FlopCounterMode(display=False) as products, Results() as results:
        part = ops.blocks(q, k, v, layout.span(), Blocks(ids, block)) if block else ops.band(q, k, v, layout.span(70))
        part.out.sum().backward()
    return torch.tensor([products.get_total_flops(), sum(results.sizes)])


@pytest.mark.parametrize("block", [None, 1, 32], ids=["window", "keys", "blocks"])
def test_the_work_of_a_fixed_budget_doubles_with_the_length(block):
    short, long = work(LENGTH, block), work(2 * LENGTH, block)
    assert (long <= 2.5 * short).all()  # masking dense attention would give 4
