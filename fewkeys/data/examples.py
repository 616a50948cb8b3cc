"""Conversations, and prompts with their completions, as the rows of a table hold them."""

import ast
import json
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .columns import Columns, WrongColumns, matches

CHAT_COLUMNS = ("messages", "conversations", "conversation")
_OPTIONAL = ("system", "tools", "chat_template_kwargs")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
# A CSV file holds a conversation as JSON or, from pandas, as Python writes it.
_RECORDS = re.compile(r"""\s*(?:\[\s*)?\{\s*(["'])""")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


class Example(NamedTuple):
    """Either two texts, or `completion` is a conversation whose first `prompt` messages are no answers."""

    prompt: Any
    completion: Any
    template_options: dict[str, Any]
    place: str  # words that help to find it in the data

    @property
    def has_question(self) -> bool:
        if isinstance(self.prompt, str):
            return bool(self.prompt.strip())
        return any(x["role"] != "assistant" and x["content"].strip() for x in self.completion)


class ExampleColumns(Columns):
    """A document is an `Example` in JSON. Each table may have its own kind.

    Several `prompt` columns are joined by line feeds. With `chat`, two texts are a user's and an assistant's message.
    """

    holds_text = False

    def __init__(
        self,
        messages: str | None = None,
        prompt: str | Sequence[str] | None = None,
        completion: str | None = None,
        chat: bool = False,
    ) -> None:
        pair = [*Columns(prompt or "prompt").names, completion or "completion"]
        self.chat, self.is_named = chat, bool(prompt or completion)
        if self.is_named:
            self.layouts, self.option = [pair], "--prompt-column and --completion-column"
        else:
            self.layouts = [[messages]] if messages else [*([name] for name in CHAT_COLUMNS), pair]
        self.names = self.layout = self.layouts[0]
        self.used = True  # what is no table is refused as it is read
        self.is_found = False  # whether the data has shown itself to be examples

    def any_in(self, header: Sequence[str]) -> bool:
        return any(matches(header, name) for layout in self.layouts for name in layout)

    def positions(self, header: Sequence[str], place: object) -> list[int]:
        self.layout = max(self.layouts, key=lambda names: sum(bool(matches(header, x)) for x in names) / len(names))
        self.names = self.layout + [name for name in _OPTIONAL if matches(header, name) and name not in self.layout]
        return super().positions(header, place)

    def document(self, cells: Iterable[object], place: object) -> str:
        row = {name: _value(x) for name, x in zip(self.names, cells, strict=True)}
        self.is_found |= self.layouts != [self.layout]  # a column that the user named may yet hold text
        example = self._example([row.pop(name) for name in self.layout], row, place)
        self.is_found |= example is not None
        return "" if example is None else json.dumps(example, ensure_ascii=False, default=str)

    def whole(self, text: str, place: object) -> str:
        if not text.strip() or (isinstance(place, Path) and place.stem.upper() in ("README", "LICENSE")):
            return ""
        raise WrongColumns(f"{place} is plain text, which has no answers. Train on text or on examples, not on both.")

    def _example(self, cells: list[Any], others: dict[str, Any], place: object) -> Example | None:
        if all(cell in (None, [], "[]") or (isinstance(cell, str) and not cell.strip()) for cell in cells):
            return None
        prompt: Any
        completion: Any
        if len(cells) == 1:
            given = _parsed(cells[0], place)
            if not (given and isinstance(given, list) and isinstance(_parsed(given[0], place), dict)):
                raise WrongColumns(
                    f"Column {self.layout[0]!r} of {_described(place, str(given))} holds no conversation. Give a list, "
                    'in JSON, of objects with a "role" and a "content".'
                )
            prompt, completion = [], [_message(x, place) for x in given]
        else:
            *parts, completion = (_side(cell, name, place) for cell, name in zip(cells, self.layout, strict=True))
            if len(parts) > 1 and not all(isinstance(part, str) for part in parts):
                raise ValueError(f"Several prompt columns are joined as text, but {place} has messages in one.")
            prompt = parts[0] if len(parts) == 1 else "\n".join(filter(None, parts))
            if isinstance(prompt, str) and isinstance(completion, str) and not (self.chat or "system" in others):
                return Example(prompt, completion, {}, _described(place, prompt))
            if isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
            if isinstance(completion, str):
                completion = [{"role": "assistant", "content": completion}]
        messages = prompt + completion
        system = []
        if others.get("system") and not any(x["role"] == "system" for x in messages):
            system = [_message({"role": "system", "content": others["system"]}, place)]
        options = _parsed(others.get("chat_template_kwargs"), place) or {}
        tools = _parsed(others.get("tools"), place) or []
        if not isinstance(options, dict) or not isinstance(tools, list):
            raise ValueError(f"In {place}, tools must be a list, and chat_template_kwargs an object.")
        options = {name: x for name, x in options.items() if x is not None}
        options |= {"tools": [_parsed(tool, place) for tool in tools]} if tools else {}
        first = next((x["content"] for x in messages if x["role"] != "system"), "")
        return Example(len(system + prompt), system + messages, options, _described(place, first))


def _value(cell: Any) -> Any:
    """NaN is pandas' mark for an empty cell."""
    if isinstance(cell, float) and math.isnan(cell):
        return None
    return cell.decode() if isinstance(cell, bytes) else cell


def _parsed(cell: Any, place: object) -> Any:
    if not isinstance(cell, str) or not (start := _RECORDS.match(cell)):
        return {"[]": [], "{}": {}}.get(cell, cell) if isinstance(cell, str) else cell
    try:
        return json.loads(cell) if start[1] == '"' else ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise ValueError(f"A cell of {_described(place, cell)} is not valid JSON ({error}). Correct it.") from error


def _side(cell: Any, name: str, place: object) -> Any:
    """A prompt or a completion. JSON other than messages stays text, since models are taught to write it."""
    if isinstance(cell, list) or (isinstance(cell, str) and _MESSAGES.match(cell)):
        return [_message(x, place) for x in _parsed(cell, place)]
    if isinstance(cell, str | None):
        return cell or ""
    if isinstance(cell, int | float):  # a spreadsheet's export, of an answer such as 42
        return json.dumps(cell)
    raise ValueError(f"Column {name!r} of {place} holds {type(cell).__name__} values, not text or messages.")


def _message(given: Any, place: object) -> dict[str, Any]:
    """In OpenAI's words, from those or ShareGPT's. A template may pass over a role that it doesn't know."""
    fields = given if isinstance(given := _parsed(given, place), dict) else {}
    # A table fills in the keys that only other messages have, and templates ask whether a key is there.
    message = {name: x for name, x in fields.items() if _value(x) is not None and x != []}
    role = message.pop("role", None) or message.pop("from", None)
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise ValueError(f"A message in {place} has the role {role!r}. Use system, user, assistant or tool.")
    if not ({"content", "value"} & fields.keys() or "tool_calls" in message):
        raise ValueError(f'A message in {place} has no "content". It has: {", ".join(fields)}.')
    content = message.pop("content", None) if "content" in message else message.pop("value", "")
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in content):
        content = "".join(part.get("text") or "" for part in content)
    if not isinstance(content, str | int | float):
        raise ValueError(f"A message in {place} holds something other than text, which is all that train reads.")
    if calls := _parsed(message.pop("tool_calls", None), place):
        message["tool_calls"] = [_tool_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": known, "content": content if isinstance(content, str) else json.dumps(content), **message}


def _tool_call(call: Any, place: object) -> Any:
    """OpenAI writes the arguments as a string of JSON. Templates take an object, and would put a string in quotes."""
    if not isinstance(call := _parsed(call, place), dict):
        raise ValueError(f'A message in {place} has "tool_calls" that are not a list of objects.')
    if "function" in call:
        return call | {"function": _tool_call(call["function"], place)}
    return call | {"arguments": _parsed(call.get("arguments"), place) or {}}


def _described(place: object, start: str) -> str:
    return f"{place} ({textwrap.shorten(start[:200], 50, placeholder=' ...')!r})"
