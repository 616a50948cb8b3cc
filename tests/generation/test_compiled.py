"""The decode step under a static cache is one graph, which a device can replay."""

import pytest
import torch
from transformers import CompileConfig

from fewkeys.compat import CACHE_NAME
from tests.contract.cases import cases
from tests.contract.harness import logits_of, new_cache, random_model
from tests.generation.support import (
    PROMPT,
    addresses_of,
    assert_matches_one_pass,
    every_mechanism,
    extended,
    filled_cache,
    generate,
    prompts,
    refused,
)


class Graphs(list):
    """A compiler back end that keeps each graph and runs it as it is."""

    def __call__(self, graph, _):
        self.append(graph)
        return graph.forward

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __deepcopy__(self, _):
        return self  # generate copies its options

    def as_option(self):
        config = CompileConfig(fullgraph=True, backend=self, mode=None)
        config._compile_all_devices = True
        return dict(compile_config=config)


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return Graphs()


@every_mechanism
def test_one_graph_serves_every_token_prompt_and_turn(case, fast, graphs, tmp_path):
    model = random_model(case, fast)
    for length, options in [(2, {}), (PROMPT, dict(prefill_chunk_size=8))]:
        tokens, mask = prompts(fast, 0, 1, length=length)
        output = generate(model, tokens, mask, cache_implementation="static", **graphs.as_option(), **options)
        assert_matches_one_pass(model, fast, output, mask)
    cache = output[CACHE_NAME]
    cache.save(tmp_path / "cache")
    tokens, mask = output.sequences, extended(mask, output.sequences)
    for continued in [cache, type(cache).load(tmp_path / "cache", model, cache.get_max_length())]:
        output = generate(model, tokens, mask, cache=continued, **graphs.as_option())
        assert_matches_one_pass(model, fast, output, mask)
    assert len(graphs) == 1
    host_reads = {"item", "tolist", "nonzero", "_local_scalar_dense", "cpu"}
    assert not host_reads & {getattr(node.target, "__name__", node.target) for node in graphs[0].graph.nodes}

    with refused(cache, "The static cache is full"):
        generate(model, output.sequences, cache=cache, max_new_tokens=cache.get_max_length(), **graphs.as_option())


@cases("nsa-mass", "nsa-key", "memory_sparse-layer", "memory_sparse-ternary", "mosrah-topk")
def test_the_other_ways_of_choosing_keys_compile_too(case, fast, graphs):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    output = generate(model, tokens, mask, cache_implementation="static", **graphs.as_option())
    assert_matches_one_pass(model, fast, output, mask)
    assert len(graphs) == 1


@every_mechanism
@torch.no_grad()
def test_a_hand_written_loop_keeps_its_storage_until_the_cache_is_full(case, fast, graphs):
    model, (tokens, _) = random_model(case, fast), prompts(fast, 0, length=24)
    cache, step = (
        filled_cache(model, tokens, length=3, max_cache_len=24),
        torch.compile(model, fullgraph=True, backend=graphs),
    )
    addresses = addresses_of(cache)
    logits = [
        step(tokens[:, n, None].clone(memory_format=torch.contiguous_format), cache=cache).logits for n in range(3, 24)
    ]
    fast.assert_close(torch.cat(logits, 1), logits_of(model, tokens)[:, 3:])
    assert len(graphs) == 1
    assert addresses_of(cache) == addresses
    with refused(cache, "The static cache is full"):
        model(tokens[:, :1], cache=cache)
    if fast.device == "cpu":  # on a GPU this is a device-side assertion, which ends the process's use of it
        with refused(cache, "The static cache is full", RuntimeError):
            step(tokens[:, :1], cache=cache)


@every_mechanism
def test_a_gpu_replays_the_step_as_generate_compiles_it(case, fast, graphs):
    if fast.device != "cuda":
        pytest.skip("generate compiles by itself only on an accelerator")
    model, counters = random_model(case, fast), torch._dynamo.utils.counters
    cache = new_cache(model, max_cache_len=48)
    counters.clear()
    for length in [PROMPT, 3]:
        tokens, mask = prompts(fast, 0, 2, length=length)
        cache.reset()
        output = generate(model, tokens, mask, cache=cache, max_new_tokens=12, compile_config=CompileConfig(True))
        assert_matches_one_pass(model, fast, output, mask)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]
    assert not cache.is_recording
