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
    head = list(islice(file, _TITLE_LINES + 2))  # with the header and a row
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
    readings = [(n, x) for n, line in enumerate(lines) for x in _SEPARATORS if len(_cells(line, x)) > 1]
    readings += [(n, _NO_SEPARATOR) for n, line in enumerate(lines) if line.strip()]
    widths = {(n, x): _width(_cells(lines[n], x)) for n, x in readings}
    if not (named := sorted((n, x) for n, x in readings if columns.any_in(_cells(lines[n], x)))):
        return max(readings, key=lambda x: widths[x] > 1, default=(0, ","))  # the caller lists this line's names
    unquoted = [(n, x) for n, x in named if "".join(lines[:n]).count('"') % 2 == 0]
    tables = [(n, x) for n, x in named if _starts_table(lines[n:], x)]
    start, separator = named[0]
    if separator == _NO_SEPARATOR:  # a title, too, may be the word "Text"
        start, separator = next(
            ((n, x) for n, x in tables if (n, x) in unquoted and not _is_spaced(lines[n], x)), named[0]
        )
    is_set_apart = not lines[start - 1].strip() and (start, separator) in unquoted
    for n, x in (reading for reading in readings if reading[0] < start):
        if x == _NO_SEPARATOR:
            may_be_cell = (start, separator) not in tables or (n, x) in named
            is_rival = may_be_cell and not is_set_apart and not lines[n].startswith(("sep=", "# "))
        else:
            is_rival = ((start, x) in widths or separator == _NO_SEPARATOR) and _may_head(lines[n], lines[start], x)
        if is_rival:
            raise ValueError(
                f"The header of {place} is ambiguous: line {start + 1} names the column, but may be a row under line "
                f"{n + 1}, which has: {', '.join(repr(cell[:40]) for cell in _cells(lines[n], x)[:30])}. Choose one of "
                "those with --column, or delete the lines above the header."
            )
    return start, separator


def _starts_table(lines: list[str], separator: str) -> bool:
    """Whether the row after the first line has several cells."""
    return len(next(filter(_width, csv.reader(lines[1:], delimiter=separator)), [])) > 1


def _may_head(line: str, row: str, separator: str) -> bool:
    """Whether `line` may be the header of `row`. A title is narrower, or is prose such as "Exported today, by me"."""
    names, cells = _cells(line, separator), _cells(row, separator)
    is_prose = _is_spaced(line, separator) and " " in names[0] and not _is_spaced(row, separator)
    has_number = any(cell.strip().isdigit() for cell in cells)
    return _width(names) > 1 and (has_number or (_width(names) >= _width(cells) and not is_prose))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _width(cells: list[str]) -> int:
    """Without the blank cells at the end, with which a spreadsheet pads a title."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _is_spaced(line: str, separator: str) -> bool:
    """Whether it is typed as "a, b", as prose and some headers are."""
    rest = line.rstrip("\n").rstrip(separator).split(separator)[1:]
    return bool(rest) and all(cell.startswith(" ") for cell in rest) and not rest[-1].endswith(" ")
