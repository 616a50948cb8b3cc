"""A trace against the keys that the per-token reference reads, and its pictures."""

import io
from collections import defaultdict
from html.parser import HTMLParser

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fewkeys
from tests.contract.cases import CASES, FULL, SLIDING, every_case, every_mechanism
from tests.contract.harness import logits_of, random_model, random_tokens
from tests.contract.runtimes import RUNTIMES, Runtime
from tests.data.words import word_tokenizer
from tests.reference import reference_forward
from tests.stock.families import BUDGETS, TOKENS, sparse_model, tiny_model

TILED = Runtime(*RUNTIMES["tiled"], "cpu")


def traced(trace):
    """{(layer, kind, query, head): keys}, in the reference's terms."""
    found = defaultdict(set)
    for layer, reads in trace.reads.items():
        for part, seen in reads.items():
            kind = part if part in ("summary", "memory", "routed") else "token"
            for head, place, key in seen.nonzero().tolist():
                found[layer, kind, trace.queries[place], head].add(key)
    return found


@torch.no_grad()
def expected(model, tokens, queries):
    parameters, reads = {name: x.cpu().double() for name, x in model.named_parameters()}, {}
    reference_forward(model.config.mechanism, model.config, parameters, tokens.cpu(), reads=reads)
    return {key: keys for key, keys in reads.items() if keys and key[2] in queries}


def assert_traces_the_reference(case, runtime, length, queries):
    model, tokens = random_model(case, runtime), random_tokens(runtime, length=length)[0]
    assert traced(fewkeys.trace_keys(model, tokens, queries)) == expected(model, tokens, queries)


@every_case
def test_a_trace_holds_the_keys_that_the_reference_reads(case):
    assert_traces_the_reference(case, TILED, 27, [26, 0, 7, 21])


@every_mechanism
@pytest.mark.parametrize("length", [1, 3, 22])
def test_on_every_back_end_and_within_the_budget(case, runtime, length):
    assert_traces_the_reference(case, runtime, length, range(length))


@pytest.mark.parametrize("mechanism", BUDGETS)
def test_a_stock_model_reads_what_its_conversion_does(mechanism):
    kinds = {"layer_types": [SLIDING, mechanism, mechanism, FULL]}  # the first and third slide by themselves
    converted = fewkeys.convert(tiny_model("qwen2"), mechanism, **BUDGETS[mechanism], **kinds)
    (by_name := sparse_model("qwen2", mechanism)).config.fewkeys |= kinds
    trace = fewkeys.trace_keys(by_name, TOKENS[:1], [20, -1])
    assert traced(trace) == expected(converted, TOKENS[0], [20, 42])
    assert trace.positions(20, layer=0) == list(range(10, 21)) and trace.positions(layer=3) == list(range(43))


def test_layers_without_attention_are_left_out():
    model = sparse_model("lfm2", "nsa", layer_types=["conv", FULL] * 2)
    assert list(fewkeys.trace_keys(model, TOKENS[0]).reads) == [1, 3]
    assert list(fewkeys.trace_keys(model, TOKENS[0], layers=-1).reads) == [3]


def test_the_model_is_left_as_it_was():
    model, tokens = random_model(CASES["nsa"].but(residual_dropout=0.5), TILED), random_tokens(TILED)
    before, reads = logits_of(model, tokens), traced(fewkeys.trace_keys(model, tokens))
    assert traced(fewkeys.trace_keys(model.train(), tokens)) == reads
    assert all(module.training for module in model.modules())
    assert torch.equal(logits_of(model.eval(), tokens), before)


def test_routed_heads_follow_the_others():
    trace = fewkeys.trace_keys(random_model(CASES["mosrah"], TILED), random_tokens(TILED))
    assert trace.positions(layer=0, head=3) == list(range(26, 31))
    assert trace.positions(layer=0, head=4) == list(range(31))  # the global one
    routed = [trace.positions(layer=0, head=5 + head) for head in range(6)]
    assert routed == [seen.nonzero()[:, 0].tolist() for seen in trace.reads[0]["routed"][:, 0]]
    assert sum(map(bool, routed)) == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TOKENS, {}, "one text"),
        ([], {}, "one text"),
        (["w3"], {}, "one text"),
        ([3, 97], {}, "tokens that the model lacks"),
        ([3] * 129, {}, "at most 128"),
        ("w3", {}, "tokenizer="),
        ([3, 4], {"queries": 2}, "from -2 to 1"),
        ([3, 4], {"layers": []}, "from -4 to 3"),
    ],
)
def test_bad_input_is_refused(text, options, message):
    with pytest.raises(ValueError, match=message):
        fewkeys.trace_keys(sparse_model("llama", "nsa"), text, **options)


def test_a_dense_model_a_huge_trace_and_what_was_not_traced_are_refused():
    with pytest.raises(ValueError, match="attn_implementation"):
        fewkeys.trace_keys(tiny_model("llama"), [3])
    model = sparse_model("llama", "nsa", max_position_embeddings=10**4)
    with pytest.raises(ValueError, match="fewer queries"):
        fewkeys.trace_keys(model, [3] * 10**4, range(10**4))
    trace = fewkeys.trace_keys(model, "w3 w4", layers=1, tokenizer=word_tokenizer())
    for options in {"query": 0}, {"layer": 0}, {"head": 4}, {"rows": "keys"}:
        with pytest.raises(ValueError, match=r"traced|no head|rows must"):
            trace.plot(**options)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.styles = set(), "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.styles += [dict(attributes)["style"]] if "title" in dict(attributes) else []

    def handle_data(self, data):
        self.text += data


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def test_the_pictures_show_what_was_read_and_text_stays_text():
    text, model = "<b>né</b> &lt; $\\x$\n<script>1</script>", sparse_model("llama", "memory_sparse", vocab_size=256)
    trace = fewkeys.trace_keys(model, text, [9, -1], tokenizer=byte_tokenizer())
    read = trace.positions(layer=1)
    assert len(read) == 8
    for tokens in trace.tokens, [text] * len(trace.tokens):  # the second has the markup within each token
        trace.tokens = tokens
        page = Page(trace.html(layer=1))
        assert page.tags == {"div", "p", "span"} and page.text.endswith(text)
    assert [n for n, style in enumerate(page.styles) if ",0.00)" not in style] == read
    trace.tokens = ["$\\x$"] * len(trace.tokens)
    figure = trace.plot(layer=1)
    figure.savefig(io.BytesIO(), dpi=20)  # as a formula, the label would not parse
    is_coloured = torch.tensor(figure.axes[0].images[0].get_array().data).std(2) > 0.01
    assert [row.nonzero()[:, 0].tolist() for row in is_coloured] == [trace.positions(9, 1), read]


@pytest.mark.parametrize(("rows", "count"), [("queries", 1), ("layers", 2), ("heads", 8), ("parts", 2)])
def test_a_map_has_the_rows_that_were_asked_for(rows, count):
    trace = fewkeys.trace_keys(random_model(CASES["memory_sparse"], TILED), random_tokens(TILED))
    assert [axes.images[0].get_array().shape[:2] for axes in trace.plot(rows).axes] == [(count, 31), (count, 3)]
