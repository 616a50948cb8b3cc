"""A pretrained model on real text, in other CPU engines and in ours: speed, memory and exactly right answers."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from fewkeys.data.facts import FREE_TOKENS, Question, make_probes
from fewkeys.data.files import read_texts
from fewkeys.data.passages import passages
from fewkeys.evaluation.timing import LONG_WARM_UP, Stopwatch, Timing
from fewkeys.utils.loading import max_positions
from fewkeys.utils.progress import progress

from .peer_models import ENVIRONMENT, FILES, peer_model
from .peer_report import ENGINES, Results

LENGTHS = (16384, 32768)
_TOKENS_PER_FACT, _SHORTEST_WITH_FACTS = 64, 256
_REPEATS = 5  # for a passage that is no longer than the warm-up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "--only peers",
        "OpenVINO and llama.cpp need an environment of their own: pip install openvino-genai optimum-intel gguf "
        "llama-cpp-python --no-binary llama-cpp-python, which builds that for this processor.",
    )
    group.add_argument("--model", default="ibm-granite/granite-4.0-350m", help="default: %(default)s")
    group.add_argument("--data", nargs="+", help="the text, as for `fewkeys evaluate`")
    group.add_argument("--engines", nargs="*", choices=ENGINES, default=[*ENGINES], help="none: only show the results")
    group.add_argument("--facts", type=int, default=96, help="codes to recall, or fewer in a short passage")
    group.add_argument("--rows", type=int, default=1, help="a batch of different passages, without questions")
    group.add_argument("--compile", action="store_true", help="also time our compiled step, on a static cache")
    group.add_argument(
        "--results", type=Path, default=Path("peers.json"), help="gains each cell; a plot goes beside it"
    )
    group.add_argument("--peer-python", type=Path, help="the Python of the peers' environment")
    group.add_argument("--peer-models", type=Path, default=Path("peer-models"), help="a folder for their weights")
    group.add_argument("--peer-chunk", type=int, default=0, help="their tokens per forward; default: as they choose")


class Engine(NamedTuple):
    process: subprocess.Popen[str]
    versions: str

    def generate(
        self, prompts: list[list[int]], n_new: int, n_read: int = 0, compiled: bool = False
    ) -> tuple[list[int], Timing]:
        request, tokens = json.dumps([prompts, n_read, n_new, compiled]), []
        stopwatch = Stopwatch()
        print(request, file=self.process.stdin, flush=True)
        while token := _reply(self.process):
            stopwatch.lap()
            tokens.append(int(token))
        if len(tokens) != n_new:
            raise SystemExit(f"The engine gave {len(tokens)} tokens, but was asked for {n_new}.")
        return tokens, stopwatch.timing()

    def peak_bytes(self) -> int | None:
        """Resident, with the weights and libraries. Only Linux tells."""
        status = Path(f"/proc/{self.process.pid}/status")
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) if status.exists() else None


def _reply(process: subprocess.Popen[str]) -> str:
    if not (line := process.stdout.readline()):
        raise SystemExit(f"The engine stopped with status {process.wait()}. The cells so far are saved.")
    return line.strip()


@contextmanager
def _started(name: str, length: int, args: argparse.Namespace) -> Iterator[Engine]:
    python, model = sys.executable, args.model
    if name in FILES:
        python, model = args.peer_python, peer_model(name, args.model, args.peer_models, args.peer_python)
    command = [python, Path(__file__).with_name("engines.py"), name, model]
    command += map(str, (length, args.rows, torch.get_num_threads(), args.peer_chunk))
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as process:
        try:
            yield Engine(process, _reply(process))
        finally:
            process.kill()


def _passages(
    texts: Any, tokenizer: PreTrainedTokenizerBase, length: int, args: argparse.Namespace
) -> tuple[list[list[int]], list[Question]]:
    if args.facts < 1 or args.rows > 1 or length < _SHORTEST_WITH_FACTS:
        return [x.tolist() for x in passages(texts, tokenizer, length - FREE_TOKENS, args.rows)], []
    probe = make_probes(texts, tokenizer, [length], {"codes": min(args.facts, length // _TOKENS_PER_FACT)})[length][0]
    return [probe.tokens.tolist()], probe.questions


def _measure(engine: Engine, rows: list[list[int]], questions: list[Question]) -> dict[str, Any]:
    def variant(n: int) -> list[list[int]]:  # with other first tokens, so that no engine finds them in its cache
        return [[row[0] ^ n, *row[1:]] for row in rows]

    passage = rows[0]
    repeats = _REPEATS if len(passage) <= LONG_WARM_UP else 1
    engine.generate([variant(repeats)[0][:LONG_WARM_UP]], 3)
    timings = [engine.generate(variant(n), FREE_TOKENS)[1] for n in reversed(range(repeats))]
    peak_bytes, right = engine.peak_bytes(), 0
    for question in progress(questions, "Asking", unit="question", leave=False):
        answer, _ = engine.generate([passage + question.prompt.tolist()], len(question.answer), n_read=len(passage))
        right += answer == question.answer.tolist()
    return {
        "first_token_seconds": statistics.median(timing.prefill_seconds for timing in timings),
        "next_token_seconds": statistics.median(1 / timing.tokens_per_second for timing in timings),
        "peak_bytes": peak_bytes,
        "right": right,
        "asked": len(questions),
        "versions": engine.versions,
    }


def _measure_compiled(engine: Engine, rows: list[list[int]]) -> dict[str, float]:
    """After `_measure`, whose reading it keeps."""
    first, later = (engine.generate(rows, n, len(rows[0]) - 1, compiled=True)[1] for n in (2, FREE_TOKENS))
    return {"compile_seconds": 1 / first.tokens_per_second, "compiled_seconds": 1 / later.tokens_per_second}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor()


def run(args: argparse.Namespace) -> Results:
    """Measures the cells that the options choose, and returns them with all that the file had."""
    results = json.loads(args.results.read_text()) if args.results.exists() else None
    if not args.engines:
        return results or sys.exit(f"{args.results} does not exist. Name the --engines to measure.")
    if not args.data:
        raise SystemExit("The peers' table needs a text. Name it with --data.")
    if (peers := FILES.keys() & set(args.engines)) and not (args.peer_python and args.peer_python.is_file()):
        raise SystemExit(f"{min(peers)} needs --peer-python, the Python that has it. Or choose other --engines.")
    if args.rows > 1 and "llama.cpp" in args.engines:
        raise SystemExit("llama.cpp's Python API decodes one row. Choose other --engines.")
    lengths, positions = args.length or LENGTHS, max_positions(AutoConfig.from_pretrained(args.model))
    if not 2 * FREE_TOKENS <= min(lengths) <= max(lengths) <= positions:
        raise SystemExit(f"--length must lie between {2 * FREE_TOKENS} and the model's {positions:,} positions.")
    texts, tokenizer = read_texts(args.data), AutoTokenizer.from_pretrained(args.model)
    setting = {"model": args.model, "processor": _processor(), "threads": torch.get_num_threads()}
    results = results or {"setting": setting, "passages": {}, "cells": {}}
    if changed := [name for name in setting if results["setting"][name] != setting[name]]:
        raise SystemExit(f"{args.results} was measured with another {changed[0]}. Choose other --results.")
    probes = {length: _passages(texts, tokenizer, length, args) for length in lengths}
    for length, (rows, _) in probes.items():
        checksum = zlib.crc32(json.dumps(rows).encode())
        if results["passages"].setdefault(f"{args.rows} x {length}", checksum) != checksum:
            raise SystemExit(f"{args.results} has other --data or --facts at {length} tokens. Choose other --results.")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for length, (rows, questions) in probes.items():
        for name in args.engines:
            print(f"{name}, {length:,} tokens", file=sys.stderr, flush=True)
            with _started(name, length, args) as engine:
                cell = _measure(engine, rows, questions)
                if args.compile and name not in (*FILES, "stock"):
                    cell |= _measure_compiled(engine, rows)
            if name in FILES:
                cell["chunk"] = args.peer_chunk or None
            results["cells"].setdefault(f"{args.rows} x {length}", {})[name] = cell
            (new := args.results.with_suffix(".new")).write_text(json.dumps(results, indent=2) + "\n")
            os.replace(new, args.results)
    return results
