"""An argument parser that drops nothing: a repeated option adds up, or is refused."""

import argparse
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """The namespace's `given` holds the `dest` of each option that was typed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("action", None, _Store)
        self.set_defaults(given=frozenset())

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


class _Store(argparse.Action):
    """argparse's own keeps only the last value. Here lists add up, and other values must agree."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self.dest in namespace.given:
            values = self.combined(getattr(namespace, self.dest), values)
        namespace.given |= {self.dest}
        setattr(namespace, self.dest, values)

    def combined(self, earlier: Any, later: Any) -> Any:
        if self.nargs in ("+", "*"):
            return earlier + later
        if later != earlier:  # the values are not shown, since one may be a token or a whole prompt
            raise argparse.ArgumentError(self, "was given twice, with different values. Give one.")
        return later


class Flag(_Store):
    """Sets `const`. It shares a `dest` with its opposite, as --no-use-cache does with --use-cache."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        super().__call__(parser, namespace, self.const, option_string)


class Merge(_Store):
    """Each value is a dict. They add up, and must agree where they share a name."""

    def combined(self, earlier: Any, later: Any) -> Any:
        if clashes := [name for name in later if earlier.get(name, later[name]) != later[name]]:
            raise argparse.ArgumentError(self, f"{clashes[0]} was given twice, with different values. Give one.")
        return earlier | later
