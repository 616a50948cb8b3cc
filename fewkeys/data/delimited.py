"""CSV and its relatives. The csv module parses them; this finds the header, and refuses rows that don't fit it."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from .columns import Columns

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, in which a comma is only a comma
_TITLE_LINES = 20  # at most, above the header


def delimited_documents(file: TextIO, columns: Columns, place: object) -> Iterator[str]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a book
    head = list(islice(file, _TITLE_LINES + 1))
    if not "".join(head).strip() and not any(map(str.strip, file)):
        return
    start, separator = _find_header(head, columns, place)
    header = _cells(head[start], separator)
    positions = columns.positions(header, place)
    spaced = _is_spaced(head[start], separator)
    rows = csv.reader(chain(head[start + 1 :], file), delimiter=separator, skipinitialspace=spaced, strict=True)
    line, n_cells = start + 2, None  # where the next row starts; the first row's length
    try:
        for row in rows:
            # Joined files repeat their header. In a single column, that may as well be a document.
            repeats = len(row) > 1 and [x.strip('\ufeff "') for x in row] == [x.strip() for x in header]
            if _width(row) and not repeats:
                n_cells = n_cells or len(row)
                if len(row) < _width(header) or _width(row) > len(header):
                    raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
                if len(row) != n_cells:
                    raise csv.Error(f"{len(row)} cells, where the rows above have {n_cells}")
                yield columns.document([row[n] for n in positions], place)
            line = start + 2 + rows.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {line} of {place} is ambiguous ({error}). Give each row one cell for each column. Put double "
            "quotes around a cell that holds a separator, a line break or a quote, and double the quotes inside it."
        ) from error


def _find_header(lines: list[str], columns: Columns, place: object) -> tuple[int, str]:
    """The index and separator of the first line that names a column, if no line above may be the header instead."""
    splits = [(n, x) for n, line in enumerate(lines) for x in _SEPARATORS if len(_cells(line, x)) > 1]
    whole = [(n, _NO_SEPARATOR) for n, line in enumerate(lines) if line.strip()]
    named = sorted((n, x) for n, x in splits + whole if columns.any_in(_cells(lines[n], x)))
    if not named:  # the caller's message lists the names in the likeliest header
        return next(((n, x) for n, x in splits if _width(_cells(lines[n], x)) > 1), (whole or [(0, ",")])[0])
    start, separator = named[0]

    def is_outside_quotes(n: int) -> bool:
        return "".join(lines[:n]).count('"') % 2 == 0

    def heads_rows(n: int, x: str) -> bool:
        below = next(filter(_width, csv.reader(lines[n + 1 :], delimiter=x)), [])
        return len(below) > 1 or (n == _TITLE_LINES and x != _NO_SEPARATOR)

    if separator == _NO_SEPARATOR:  # a title, too, may be the word "Text"
        tables = ((n, x) for n, x in named if heads_rows(n, x) and is_outside_quotes(n) and not _is_spaced(lines[n], x))
        start, separator = next(tables, named[0])
    header, is_single = _cells(lines[start], separator), separator == _NO_SEPARATOR
    is_set_apart = not lines[start - 1].strip() and is_outside_quotes(start)
    has_number = any(cell.strip().isdigit() for cell in header)

    def may_be_header(n: int, x: str) -> bool:
        if x == _NO_SEPARATOR:
            may_be_cell = not heads_rows(start, separator) or (n, x) in named
            return may_be_cell and not is_set_apart and not lines[n].startswith(("sep=", "# "))
        if (width := _width(cells := _cells(lines[n], x))) < 2:
            return False
        is_prose = _is_spaced(lines[n], x) and " " in cells[0]  # "Exported today, by me"
        if x != separator:
            return (is_single or (start, x) in splits) and not is_prose
        return has_number or (width >= _width(header) and (not is_prose or _is_spaced(lines[start], x)))

    if above := [(n, x) for n, x in splits + whole if n < start and may_be_header(n, x)]:
        n, x = above[0]
        raise ValueError(
            f"The header of {place} is ambiguous: line {start + 1} names the column, but may be a row under line "
            f"{n + 1}, which has: {', '.join(repr(cell[:40]) for cell in _cells(lines[n], x)[:30])}. Choose one of "
            "those with --column, or delete the lines above the header."
        )
    return start, separator


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _width(cells: list[str]) -> int:
    """Without the blank cells at the end, with which a spreadsheet pads a title."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _is_spaced(line: str, separator: str) -> bool:
    """Whether it is typed as "a, b", as prose and some headers are."""
    rest = line.rstrip("\n").rstrip(separator).split(separator)[1:]
    return bool(rest) and all(cell.startswith(" ") for cell in rest) and not rest[-1].endswith(" ")
