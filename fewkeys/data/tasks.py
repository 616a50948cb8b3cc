"""The questions, as text. Each is the beginning of a sentence, so that a model needs no chat template to answer it.

The wording is as easy as it can be, since only an answer that dense attention gets right can be lost. Small models
confuse names, so the things to follow and to list are numbers.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

LEAD_IN = "\n\nAs the text above says:\n"  # ends a passage; without it, a small model makes up half of its answers
_THINGS = """
    anchor apple arrow badger balloon banana barrel basket beacon bicycle blanket bottle bridge bucket button cabin
    cactus camel camera candle canyon carpet carrot castle cellar cherry chimney circus cloud compass cottage crystal
    curtain desert diamond dolphin dragon drum eagle engine falcon feather fence forest fountain garden glacier glove
    guitar hammer harbor helmet horse island jacket jungle kettle kitchen ladder lantern lemon library lizard magnet
    marble meadow mirror monkey mountain museum needle ocean onion orchard oyster palace parrot pencil pepper piano
    pillow planet potato pumpkin puzzle pyramid rabbit rainbow ribbon river robot rocket saddle salmon scarf shovel
    spider statue sword table temple tiger tomato tower tractor trumpet tulip tunnel turtle umbrella valley village
    violin volcano wagon wallet walnut whale whistle window wizard wolf zebra otter penguin sparrow squirrel telescope
"""
_NUMBERS = range(100, 1000)
_FIGURES = ("goes to dock", "belongs to client", "travels on truck")


class Item(NamedTuple):
    sentences: list[str]  # to be planted, in this order
    parts: list[str]  # the question, and then in turn what the model has to say and the words that lead to the next


class Task(NamedTuple):
    description: str
    draw: Callable[[int, random.Random], list[Item]]  # that many items for one passage
    most: int  # in a passage


def _codes(count: int, rng: random.Random) -> list[Item]:
    items = []
    for thing in rng.sample(_THINGS.split(), count):
        parts = [f"The secret code of the {thing} is", f" {rng.randrange(10**4, 10**5)}"]
        items.append(Item(["".join(parts)], parts))
    return items


def _chains(count: int, rng: random.Random) -> list[Item]:
    items, rooms = [], rng.sample(_NUMBERS, 3 * count)
    for a, b, c in zip(rooms[::3], rooms[1::3], rooms[2::3], strict=True):
        first, second = f"Room {a} leads to room", f"Room {b} leads to room"
        items.append(Item([f"{first} {b}", f"{second} {c}"], [first, f" {b}", f".\n{second}", f" {c}"]))
    return items


def _lists(count: int, rng: random.Random) -> list[Item]:
    items, numbers = [], rng.sample(_NUMBERS, 4 * count)
    for n in range(count):
        crate, *figures = numbers[4 * n : 4 * n + 4]
        pairs = [(f"Crate {crate} {what}", f" {x}") for what, x in zip(_FIGURES, figures, strict=True)]
        # Each start names the crate again, or a small model takes any crate's figure.
        later = [part for start, figure in pairs[1:] for part in (f".\n{start}", figure)]
        items.append(Item(["".join(pair) for pair in pairs], [*pairs[0], *later]))
    return items


TASKS = {
    "codes": Task("recall a five-digit code that one sentence in the passage gives", _codes, len(_THINGS.split())),
    "chains": Task("follow two references, of which the first leads to the second", _chains, len(_NUMBERS) // 3),
    "lists": Task("list three figures about one thing, from sentences far apart", _lists, len(_NUMBERS) // 4),
}
