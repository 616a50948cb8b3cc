"""Runs `fewkeys ask`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fewkeys_cli.commands import LONGEST_ANSWER
from fewkeys_cli.inputs import standard_input

from ..data.tokens import check_vocabulary
from ..evaluation.models import step_keys_read
from ..evaluation.timing import Timing, time_generation
from ..modeling.chunking import QUESTION
from ..utils.loading import max_positions
from .chat import chat_tokens, end_tokens, has_template, preamble, preamble_tokens
from .display import Display, longer_context, timing_table
from .interrupts import StopAtCtrlC, quick_exit
from .loading import Checkpoint
from .messages import note
from .options import sampling_options
from .prompt import Prompt, tokenize_prompt
from .reading import Reading, check_cache_file

_SHORTEST_ANSWER = 32  # tokens that must fit, unless --max-new-tokens says how many
_NEW = "/new"


def run(arguments: argparse.Namespace) -> None:
    if arguments.cache:
        check_cache_file(arguments.cache)
    checkpoint = Checkpoint(arguments)
    if arguments.compare and not checkpoint.is_dense:
        raise ValueError(f"{checkpoint.name} is a fewkeys model, and has no stock attention. Leave out --compare.")
    chat = Chat(arguments, checkpoint)
    prompts = [chat.checked_prompt(question) for question in arguments.questions or ["?"]]
    tokens = preamble_tokens(chat.tokenizer, chat.preamble) if arguments.documents else []

    model = checkpoint.sparse_model()
    if arguments.ignores_pipe:  # after the checks, whose errors are one line
        note("Standard input is not read. To ask about it, add --document -.")
    with torch.inference_mode():  # throughout: outside it, a write would copy the cache
        reading = Reading(model, tokens, arguments.cache, arguments.dense_prompt)
        if tokens:
            reading.read()
        if not arguments.questions:
            reading.save()
            return _converse(chat, reading)
        first = _answer_each(chat, reading, prompts)
    if arguments.compare:
        name = checkpoint.mechanism + "*" * bool(reading.n_reused)
        ours = {name: first._replace(prefill_seconds=reading.seconds + first.prefill_seconds)}
        n_reused = reading.n_reused
        del model, reading  # so that only one model has to fit
        _compare(chat, checkpoint, prompts[0], ours)
        if n_reused:
            note(f"* without reading the {n_reused:,} tokens that {arguments.cache} held")


class Answer(NamedTuple):
    text: str
    timing: Timing
    is_interrupted: bool


class Chat:
    """Makes the prompts, and answers them."""

    def __init__(self, arguments: argparse.Namespace, checkpoint: Checkpoint) -> None:
        self.arguments, self.checkpoint = arguments, checkpoint
        self.config, self.tokenizer = checkpoint.sparse_config(), checkpoint.tokenizer()
        if not has_template(self.tokenizer):
            raise ValueError(
                f"{checkpoint.tokenizer_name} has no chat template, so it was not tuned to answer questions. Choose an "
                "instruction-tuned model, name its --tokenizer, or continue a text with `fewkeys generate`."
            )
        self.preamble = preamble(arguments.documents)
        self.positions, self.reserved = max_positions(self.config), arguments.max_new_tokens or _SHORTEST_ANSWER
        self.room = self.positions - self.reserved
        if self.room < 1:
            raise ValueError(f"There is no room for a question: {self.limits}. Lower --max-new-tokens.")

    @property
    def limits(self) -> str:
        return f"the model has {self.positions:,} positions, and the answer needs {self.reserved:,}"

    def prompt(self, turns: Sequence[str]) -> Prompt:
        """The documents come before the first turn. Of a text that is far too long, only the start is tokenised."""
        turns = [self.preamble + turns[0], *turns[1:]]
        if sum(map(len, turns)) > 8 * self.room:
            start = tokenize_prompt(self.tokenizer, "\n".join(turns), self.room, "first", add_special_tokens=False)
            if start.is_estimate:
                return start
        tokens = chat_tokens(self.tokenizer, turns)
        check_vocabulary(max(tokens), self.config)
        return Prompt(tokens, len(tokens), is_estimate=False)

    def checked_prompt(self, question: str) -> list[int]:
        if (prompt := self.prompt([question])).n_tokens <= self.room:
            return prompt.tokens
        what = "documents and the question have" if self.preamble else "question has"
        shorter = "Give fewer or shorter documents" if self.preamble else "Shorten it"
        lower = ", lower --max-new-tokens" * (prompt.n_tokens < self.positions)
        raise ValueError(
            f"The {what} {prompt.size}, but only {self.room:,} fit: {self.limits}. {shorter}{lower}, or choose a "
            f"model with a longer context.{longer_context(self.checkpoint, self.config)}"
        )

    def options(self, model: Any, prompt: list[int]) -> dict[str, Any]:
        """For `generate`."""
        longest = min(self.arguments.max_new_tokens or LONGEST_ANSWER, self.positions - len(prompt))
        stopping = {"max_new_tokens": longest, "eos_token_id": end_tokens(model, self.tokenizer)}
        return sampling_options(self.arguments.temperature) | stopping

    def answer(self, reading: Reading, prompt: list[int]) -> Answer:
        display, options = Display(self.tokenizer), self.options(reading.model, prompt)
        torch.manual_seed(self.arguments.seed)
        with StopAtCtrlC() as stop:
            if len(prompt) - reading.cache.get_seq_length() <= QUESTION:  # then the first token comes soon
                stop.hold()
            timing = reading.generate(prompt, display, stopping_criteria=[stop], **options)
        if not stop.is_pressed and display.tokens[-1] not in (options["eos_token_id"] or ()):
            is_full = len(prompt) + timing.new_tokens >= self.positions
            way_out = "the model has no more positions" if is_full else "--max-new-tokens allows more"
            note(f"The answer was cut after {timing.new_tokens:,} tokens: {way_out}.")
        return Answer(display.text, timing, stop.is_pressed)


def _answer_each(chat: Chat, reading: Reading, prompts: list[list[int]]) -> Timing:
    """Returns the first one's timing. Saving comes last, so that it delays no answer."""
    timings, is_interrupted = [], False
    try:
        for prompt in prompts:
            reading.rewind()
            _, timing, is_interrupted = chat.answer(reading, prompt)
            if is_interrupted:
                break
            n_keys = step_keys_read(reading.model.config, len(prompt), reading.model.device)
            note(_figures(timing, n_keys, len(prompt)))
            timings.append(timing)
    except BrokenPipeError:  # it comes between two forwards, so the cache is whole
        reading.save()
        raise
    reading.save()
    if is_interrupted:
        raise KeyboardInterrupt
    return timings[0]


def _figures(timing: Timing, n_read: float, n_keys: int) -> str:
    rate = f", then {timing.tokens_per_second:.1f} a second" if timing.tokens_per_second else ""
    keys = f"Each read {n_read:,.0f} of {n_keys:,} keys ({n_read / n_keys:.0%})"
    return f"[The first token took {timing.prefill_seconds:.1f} s{rate}. {keys}.]"


def _converse(chat: Chat, reading: Reading) -> None:
    turns: list[str] = []
    for question in _typed_lines():
        if question == _NEW:
            turns = []
            reading.rewind()
        elif (prompt := chat.prompt([*turns, question])).n_tokens > chat.room:
            way_out = f"{_NEW} forgets the earlier turns." if turns else "Shorten the question."
            refusal = f"That makes {prompt.size}, but only {chat.room:,} fit: {chat.limits}. {way_out}"
            if not sys.stdin.isatty():  # a script can't take the advice
                raise ValueError(refusal)
            note(refusal)
        else:
            answer = chat.answer(reading, prompt.tokens)
            if answer.is_interrupted and not sys.stdin.isatty():
                raise KeyboardInterrupt
            turns += [question, answer.text]


def _typed_lines() -> Iterator[str]:
    stdin = standard_input()
    # input() edits lines only where it may also write its prompt to standard output.
    edits = stdin.isatty() and sys.stdout.isatty()
    if edits:
        with suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401
    if stdin.isatty():
        note(f"Ask away. Ctrl-C stops an answer, {_NEW} forgets the earlier turns, and Ctrl-D ends.")
    while True:
        if stdin.isatty():
            print("\n" if edits else "\n> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " * edits)
        except EOFError:
            return note("") if stdin.isatty() else None
        if line.strip():
            yield line.strip()


@quick_exit()
def _compare(chat: Chat, checkpoint: Checkpoint, prompt: list[int], ours: dict[str, Timing]) -> None:
    note("\nStock attention reads the same prompt, and answers:")
    model = checkpoint.stock_model()
    torch.manual_seed(chat.arguments.seed)
    display = Display(chat.tokenizer, sys.stderr)
    stock = time_generation(model, torch.tensor([prompt]), display, **chat.options(model, prompt))
    note("\n" + timing_table(ours | {f"stock {model.config._attn_implementation}": stock}))
