"""Making a document from the cells of a row."""

from collections.abc import Iterable, Sequence

TEXT = "text"


class WrongColumns(ValueError):
    """The data is not of the kind that it was read as."""


class Columns:
    """The columns that the user asked for. A document is a row's cells in them, joined by line feeds."""

    holds_text, option = True, "--column"

    def __init__(self, column: str | Sequence[str] | None = None) -> None:
        self.names = ([column] if isinstance(column, str) else list(column)) if column else [TEXT]
        self.used = self.names == [TEXT]

    def any_in(self, header: Sequence[str]) -> bool:
        return any(matches(header, name) for name in self.names)

    def positions(self, header: Sequence[str], place: object) -> list[int]:
        found = [matches(header, name) for name in self.names]
        for name, places in zip(self.names, found, strict=True):
            if len(places) > 1:
                raise ValueError(f"{place} has {len(places)} columns called {name!r}. Rename all but one.")
            if not places:
                listed = ", ".join(repr(x[:40]) for x in header[:30]) + ", ..." * (len(header) > 30)
                raise WrongColumns(
                    f"{place} has no column {name!r}. It has: {listed or 'none'}. Choose one with {self.option}."
                )
        self.used = True
        return [places[0] for places in found]

    def document(self, cells: Iterable[object], place: object) -> str:
        """`cells` has one value for each name. A null is empty, and bytes are UTF-8, as in older Parquet files."""
        texts = []
        for name, cell in zip(self.names, cells, strict=True):
            try:
                texts.append(cell if isinstance(cell, str) else "" if cell is None else bytes.decode(cell))  # type: ignore[arg-type]
            except TypeError, UnicodeError:
                raise not_text(name, f"{type(cell).__name__} values", place) from None
        return "\n".join(texts)

    def whole(self, text: str, place: object) -> str:
        """The document for text that stands in no column."""
        return text

    def record_document(self, record: dict[str, object], place: object) -> str:
        cells = list(record.values())
        return self.document([cells[n] for n in self.positions(list(map(str, record)), place)], place)

    def check_used(self) -> None:
        if not self.used:
            raise ValueError(
                f"--column {self.names[0]} would have no effect, since the data holds no table. Leave it out, or end "
                "the table's name in .csv, .tsv, .jsonl, .json or .parquet."
            )


ColumnChoice = str | Sequence[str] | Columns | None


def as_columns(column: ColumnChoice) -> Columns:
    return column if isinstance(column, Columns) else Columns(column)


def not_text(name: str, contents: object, place: object) -> ValueError:
    return WrongColumns(f"Column {name!r} of {place} holds {contents}, not text. Choose another with --column.")


def matches(header: Sequence[str], name: str) -> list[int]:
    """Where `name` stands exactly or, failing that, but for letter case and surrounding spaces."""
    exact = [n for n, x in enumerate(header) if x == name]
    return exact or [n for n, x in enumerate(header) if x.strip().casefold() == name.strip().casefold()]
