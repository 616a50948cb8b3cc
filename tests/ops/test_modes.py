"""Under each mode of autograd a model is right, or raises and names the way out. Export raises."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.autograd import functional
from transformers import AutoModelForCausalLM, LlamaConfig

from fewkeys.ops.layout import Layout
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.rotary import rotate
from fewkeys.ops.types import Span
from fewkeys.utils.distillation import distillation_loss
from tests.contract.cases import BACKBONE, CASES, cases, every_mechanism
from tests.contract.harness import noise, random_model, random_tokens
from tests.contract.runtimes import RUNTIMES, Runtime

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore::DeprecationWarning")
EAGER, TILED = (Runtime(*RUNTIMES[name], "cpu") for name in ("eager", "tiled"))


def gradient(f, x):
    return functional.vjp(f, x)[1]


def tangent(f, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, direction))).tangent


# Each gives the derivative of a scalar function f at x along a direction d.
FIRST_ORDER = {
    "dual tensors": tangent,
    "dual tensors under no_grad": torch.no_grad()(tangent),
    "func.jvp": lambda f, x, d: torch.func.jvp(f, (x,), (d,))[1],
    "func.grad": lambda f, x, d: (torch.func.grad(f)(x) * d).sum(),
    "func.jacrev": lambda f, x, d: (torch.func.jacrev(f)(x) * d).sum(),
    "vmap of grad": lambda f, x, d: (torch.vmap(torch.func.grad(f))(torch.stack([d, x]))[1] * d).sum(),
    "batched gradients": lambda f, x, d: (functional.jacobian(f, x, vectorize=True) * d).sum(),
    "double backward": lambda f, x, d: functional.jvp(f, x, d)[1],
}


def problem(model, length=22):
    """A scalar function of the embeddings, a point and a direction."""
    x = model.requires_grad_(False).get_input_embeddings()(random_tokens(EAGER, length=length).to(model.device))
    return lambda x: model(inputs_embeds=x).logits.sin().sum(), x, noise("direction", *x.shape).to(x)


def stock_model(mechanism):
    budget = {"nsa": {"nsa_select_topk": 3, "sliding_window_size": 4}, "memory_sparse": {"sparse_topk": 4}}[mechanism]
    config = LlamaConfig(**BACKBONE, fewkeys=budget)
    return AutoModelForCausalLM.from_config(config, attn_implementation=mechanism).eval()


def assert_every_mode_raises(f, x, direction):
    for mode in (*FIRST_ORDER.values(), functional.vhp):
        with pytest.raises(NotImplementedError, match='attn_implementation="eager"'):
            mode(f, x, direction)


@cases("nsa", "nsa-key", "memory_sparse-layer", "memory_sparse-ternary", "growing_memory", "mosrah", "mosrah-topk")
def test_eager_is_right_in_every_mode(case):
    f, x, direction = problem(random_model(case, EAGER))
    expected = (gradient(f, x) * direction).sum()
    for name, mode in FIRST_ORDER.items():
        if (case.mechanism, name) == ("mosrah", "vmap of grad"):
            with pytest.raises(NotImplementedError, match="one batch"):
                mode(f, x, direction)
        else:
            EAGER.assert_close(mode(f, x, direction), expected, name)
    if not case.fields.get("ternary_projections"):  # a straight-through gradient is no difference quotient
        quotient = (gradient(f, x + 1e-6 * direction) - gradient(f, x - 1e-6 * direction)) / 2e-6
        torch.testing.assert_close(functional.vhp(f, x, direction)[1], quotient, atol=1e-6, rtol=1e-6)


def test_a_ternary_weight_keeps_its_tangent_in_inference():
    model, name = random_model(CASES["memory_sparse-ternary"], EAGER), "model.layers.0.self_attn.v_proj.weight"
    weight = model.get_parameter(name).detach()

    def f(weight):
        return torch.func.functional_call(model, {name: weight}, random_tokens(EAGER)).logits.sin().sum()

    with torch.no_grad():
        found = tangent(f, weight, weight.cos())
    EAGER.assert_close(found, (gradient(f, weight) * weight.cos()).sum())


@cases("nsa", "memory_sparse-ternary", "growing_memory", "mosrah")
def test_a_fast_model_raises_in_every_other_mode(case):
    assert_every_mode_raises(*problem(random_model(case, TILED)))


@pytest.mark.parametrize("mechanism", ["nsa", "memory_sparse"])
def test_a_stock_model_raises_in_every_other_mode(mechanism):
    assert_every_mode_raises(*problem(stock_model(mechanism)))


def test_each_kernel_is_right_or_raises(backend, where):
    x, direction = (noise(name, 1, 1, 3, 16).to(where) for name in ("x", "direction"))
    span = Span(torch.zeros(1, 1, device=where), torch.arange(1, 4, device=where)[None])
    cos, sin = direction[..., :8].cos().repeat(1, 1, 1, 2), direction[..., :8].sin()
    layout = Layout.without_past(torch.ones(1, 3, dtype=torch.bool, device=where), None)
    calls = [
        lambda x, name: Primitives(name, x).window(x, x, x, layout),
        lambda x, name: Primitives(name, x).band(direction, direction, x, span).out,
        lambda x, name: (
            Primitives(name, x).scoring_band(x[:, :, :1], x, x, Span(span.lo[:, 2:], span.hi[:, 2:]))[0].out
        ),
        lambda x, name: Primitives(name, x).mix([x, direction], x[None, ..., 0].expand(2, -1, -1, -1)),
        lambda x, name: rotate(x, cos, torch.cat([-sin, sin], 3), name),
    ]
    for call in calls:
        for mode in (*FIRST_ORDER.values(), lambda *args: functional.vhp(*args)[1]):
            ours, eager = (lambda x, n=n, call=call: call(x, n).sin().sum() for n in (backend, "eager"))
            try:
                torch.testing.assert_close(mode(ours, x, direction), mode(eager, x, direction), atol=1e-5, rtol=1e-4)
            except NotImplementedError as error:
                assert 'attn_implementation="eager"' in str(error)


def test_the_distillation_loss_raises_beyond_its_first_derivative():
    student, teacher = noise("student", 3, 9), noise("teacher", 3, 9)
    for mode in (functional.vhp, *(FIRST_ORDER[name] for name in ("dual tensors under no_grad", "func.grad"))):
        with pytest.raises(NotImplementedError, match="kl_div"):
            mode(lambda x: distillation_loss(x, teacher) + x.sin().sum(), student, teacher)


@every_mechanism
def test_create_graph_alone_keeps_the_first_derivative(case):
    f, x, _ = problem(random_model(case, TILED))
    TILED.assert_close(functional.vjp(f, x, create_graph=True)[1], gradient(f, x))


def test_vmap_over_masks_says_to_use_a_batch():
    model, tokens = random_model(CASES["nsa"], EAGER), random_tokens(EAGER, rows=2)[:, None]
    with pytest.raises(NotImplementedError, match="one batch"):
        torch.vmap(lambda ids, mask: model(ids, attention_mask=mask).logits)(tokens, tokens > 3)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["nsa", "mosrah", "stock"])
def test_export_raises(name):
    model = stock_model("nsa") if name == "stock" else random_model(CASES[name], TILED)
    model, tokens = model.requires_grad_(False), random_tokens(TILED)
    with pytest.raises(NotImplementedError, match=r"does not support torch\.export"):
        torch.export.export(model, (tokens,))
    with pytest.raises(NotImplementedError, match=r"does not support torch\.export"):
        torch.jit._get_trace_graph(model, (tokens,))  # as the older ONNX exporter does
