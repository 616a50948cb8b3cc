"""Serves one inference engine to peers.py. It imports only what that engine needs, so it runs in any environment.

Each line of input is a request in JSON. The reply is one line per step, as soon as it is done, with the first row's
new token, and then an empty line.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from itertools import count, islice
from typing import Any

Emit = Callable[[int], None]
# (prompts, how many of their first tokens the engine has read before, new tokens, whether to compile, emit).
# Decoding is greedy.
Generate = Callable[[list[list[int]], int, int, bool, Emit], None]


def transformers_engine(args: argparse.Namespace) -> tuple[str, Generate]:
    import torch
    from transformers import AutoModelForCausalLM, CompileConfig
    from transformers.generation.streamers import BaseStreamer

    if is_ours := args.engine != "stock":
        import fewkeys  # noqa: F401
    torch.set_num_threads(args.threads)
    attention = {"attn_implementation": args.engine} if is_ours else {}
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, **attention)
    past: dict[str, Any] = {}  # the cache, under the name that this release of transformers gives it

    class Streamer(BaseStreamer):
        def __init__(self, emit: Emit) -> None:
            self.emit = emit

        def put(self, tokens: torch.Tensor) -> None:
            if tokens.ndim == 1:  # not the prompt
                self.emit(int(tokens[0]))

        def end(self) -> None:
            pass

    compile_config = CompileConfig(mode="default")
    compile_config._compile_all_devices = True  # by itself, generate compiles only on an accelerator

    def as_static(cache: Any) -> Any:
        """Without reading the prompt again."""
        with tempfile.TemporaryDirectory() as folder:
            cache.save(f"{folder}/cache")
            return type(cache).load(f"{folder}/cache", model, max_cache_len=args.context)

    def generate(prompts: list[list[int]], n_read: int, n_new: int, compiled: bool, emit: Emit) -> None:
        if not n_read:
            past.clear()
        for name, cache in past.items():
            cache.crop(n_read - cache.get_seq_length())
            past[name] = as_static(cache) if compiled and not cache.is_compileable else cache
        tokens = torch.tensor(prompts)
        options = {"do_sample": False, "min_new_tokens": n_new, "max_new_tokens": n_new, "streamer": Streamer(emit)}
        options |= {"compile_config": compile_config} if compiled else {}
        output = model.generate(
            tokens, attention_mask=torch.ones_like(tokens), return_dict_in_generate=True, **options, **past
        )
        name = "cache" if "cache" in output else "past_key_values"
        past[name] = output[name]

    return f"transformers {version('transformers')}, torch {torch.__version__}", generate


def openvino_engine(args: argparse.Namespace) -> tuple[str, Generate]:
    """The paged pipeline, with its defaults for precision. It finds a prefix that it has read by itself."""
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    # Several rows are read in one step, or the first would be decoded while the last are still being read.
    scheduler.max_num_batched_tokens = (args.rows == 1 and args.chunk) or args.rows * args.context
    pipeline = genai.ContinuousBatchingPipeline(args.model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": args.threads})
    requests = count()

    def generate(prompts: list[list[int]], n_read: int, n_new: int, compiled: bool, emit: Emit) -> None:
        config = genai.GenerationConfig(max_new_tokens=n_new, ignore_eos=True)
        tensors = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        rows = [pipeline.add_request(next(requests), tensor, config) for tensor in tensors]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            if outputs := [row.read() for row in rows if row.can_read()]:
                assert len(outputs) == len(rows), "the rows are out of step"
                emit(*next(iter(outputs[0].values())).generated_ids)

    return f"openvino-genai {version('openvino-genai')}", generate


def llama_cpp_engine(args: argparse.Namespace) -> tuple[str, Generate]:
    """With flash attention. It finds a prefix that it has read by itself."""
    from llama_cpp import Llama

    options = {"n_threads": args.threads, "n_threads_batch": args.threads, "flash_attn": True, "verbose": False}
    chunk = {"n_batch": args.chunk, "n_ubatch": args.chunk} if args.chunk else {}
    model = Llama(args.model, n_ctx=args.context, **options, **chunk)

    def generate(prompts: list[list[int]], n_read: int, n_new: int, compiled: bool, emit: Emit) -> None:
        for token in islice(model.generate(prompts[0], temp=0), n_new):
            emit(token)

    return f"llama-cpp-python {version('llama-cpp-python')}", generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("model")
    for name in ("context", "rows", "threads", "chunk"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engine prints is no reply
    start = {"openvino": openvino_engine, "llama.cpp": llama_cpp_engine}.get(args.engine, transformers_engine)
    versions, generate = start(args)
    print(versions, file=replies)
    for request in sys.stdin:
        generate(*json.loads(request), lambda token: print(token, file=replies))
        print(file=replies)


if __name__ == "__main__":
    main()
