"""An example's tokens, with labels on its answers alone.

The tokenizer's chat template writes the text. Which tokens are answers is decided as in TRL's SFTTrainer: by a
template's generation markers, or else by where the tokens of a prompt end among those of prompt and completion.
"""

import itertools
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils as templates
from trl.data_utils import common_prefix_length

from .examples import Example
from .packing import IGNORED
from .tokens import encode, opening


class Labelled(NamedTuple):
    tokens: list[int]
    labels: list[int]  # the tokens of the answers, and IGNORED elsewhere


class Labeller:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.opening = tokenizer, opening(tokenizer)
        self.end_tokens: set[int | None] = set()  # with which the answers so far have ended
        self.has_plain = False  # whether any example went without the template

    def __call__(self, example: Example) -> list[Labelled]:
        """No sequence without an answer, and several if the template rewrites a conversation's earlier turns."""
        if isinstance(example.completion, str):
            return [self._plain(example.prompt, example.completion)] if example.completion.strip() else []
        if not self.tokenizer.chat_template:
            raise ValueError(
                "The data holds conversations, but the tokenizer has no chat template. Start from an "
                "instruction-tuned model, or name its tokenizer with --tokenizer."
            )
        messages = example.completion
        if any(x["role"] == "tool" or "tool_calls" in x for x in messages) and not self._takes_tools:
            raise ValueError(f"{example.place} has tool calls, which this model's chat template would leave out.")
        try:
            self.end_tokens.add(self._end_of_turn)
            return self._conversation(example)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The model's chat template refuses {example.place}: {error}") from error

    def _plain(self, prompt: str, completion: str) -> Labelled:
        asked, tokens = encode(self.tokenizer, [prompt, prompt + completion])
        start, end = [] if tokens[:1] == self.opening else self.opening, self.tokenizer.eos_token_id
        self.end_tokens.add(end)
        self.has_plain = True
        return _after(start + asked, start + tokens + ([] if end is None or tokens[-1:] == [end] else [end]))

    def _conversation(self, example: Example) -> list[Labelled]:
        messages, options = example.completion, example.template_options
        answers = [n for n, message in enumerate(messages) if n >= max(example.prompt, 1) and _is_answer(message)]
        if not answers:
            return []
        messages = messages[: answers[-1] + 1]
        if len(answers) == sum(x["role"] == "assistant" for x in messages) and self._marked_template:
            marked = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._marked_template,
                return_dict=True,
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"verbose": False},
                **options,
            )
            pairs = zip(marked["input_ids"], marked["assistant_masks"], strict=True)
            if any(marked["assistant_masks"]):
                return [Labelled(marked["input_ids"], [token if is_answer else IGNORED for token, is_answer in pairs])]
        sequences: list[Labelled] = []
        # Each turn is a completion of the messages before it. Consecutive answers are one turn.
        for _, group in itertools.groupby(enumerate(answers), lambda pair: pair[1] - pair[0]):
            turn = [n for _, n in group]
            new = self._turn(messages[: turn[0]], messages[: turn[-1] + 1], example)
            if sequences and new.tokens[: len(sequences[-1].tokens)] == sequences[-1].tokens:  # one pass serves both
                earlier = sequences.pop().labels
                new.labels[: len(earlier)] = earlier
            sequences.append(new)
        return sequences

    def _turn(self, prompt: list[Any], whole: list[Any], example: Example) -> Labelled:
        before, asked, answered = (
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asks, **example.template_options
            )
            for messages, asks in ((prompt, False), (prompt, True), (whole, False))
        )
        question = asked[: common_prefix_length(before, asked)]  # type: ignore[arg-type]
        if not answered.startswith(question):  # the loss would be on the question too
            raise ValueError(
                f"The model's chat template rewrites the question of {example.place} once it is answered, so the "
                "answer cannot be told from it. Give the template {% generation %} markers."
            )
        return _after(*encode(self.tokenizer, [asked, answered]))

    @cached_property
    def _marked_template(self) -> str | None:
        """The tokenizer's, or TRL's version of it, if that marks each answer together with its end."""
        if isinstance(own := self.tokenizer.chat_template, str) and self.tokenizer.is_fast:  # markers need offsets
            with suppress(ValueError):  # neither has markers
                found = templates.get_training_chat_template(self.tokenizer, require_prefix_preservation=False) or own
                return found if templates.is_chat_template_stop_token_trained(self.tokenizer, found) else None
        return None

    @cached_property
    def _takes_tools(self) -> bool:
        return templates.supports_tool_calling(self.tokenizer)

    @cached_property
    def _end_of_turn(self) -> int | None:
        return templates.get_chat_template_end_of_turn_token_id(self.tokenizer)


def _is_answer(message: dict[str, Any]) -> bool:
    """A weight of 0 is OpenAI's mark for a turn that is only context."""
    has_content = bool(message["content"].strip()) or "tool_calls" in message
    return message["role"] == "assistant" and has_content and message.get("weight") != 0


def _after(prompt: list[int], tokens: list[int]) -> Labelled:
    n = max(common_prefix_length(prompt, tokens), 1)  # nothing predicts the first token
    return Labelled(tokens, [IGNORED] * n + tokens[n:])
