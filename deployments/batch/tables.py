"""CSV as spreadsheets save it: any common delimiter, blank rows, a title above the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from deployments.batch.errors import JobError

_USUAL_COLUMNS = ("source", "inputs", "text_inputs", "text", "prompt")
_DELIMITERS = ",;\t|"
# For a file of one column, in which a comma is only a comma.
_NO_DELIMITER = "\x1f"
_HEAD_LINES = 30
csv.field_size_limit(2**21)


class Table(NamedTuple):
    header: list[str] | None
    delimiter: str
    column: int
    width: int
    is_spaced: bool = False  # a space follows each delimiter, and belongs to no cell


class Row(NamedTuple):
    line: int
    cells: list[str]
    problem: str | None = None


def read(lines: Iterator[str], field: str | None, delimiter: str | None) -> tuple[Table, Iterator[Row]]:
    """`field` is the text's column: a name in the header or, for a file without one, a number from 0."""
    head = list(islice(lines, _HEAD_LINES))
    if head and (declared := re.fullmatch(r"sep=(.)\n?", head[0])):  # Excel's own way to say
        head[0], delimiter = "\n", delimiter or declared[1]
    candidates = delimiter or _DELIMITERS
    if not any(map(str.strip, head)) and len(head) < _HEAD_LINES:
        return Table(None, _NO_DELIMITER, 0, 1), iter(())
    if field and field.isdecimal():
        table, skipped = _without_header(head, int(field), candidates), 0
    else:
        table, skipped = _with_header(head, (field,) if field else _USUAL_COLUMNS, candidates)
    rows = _rows(chain(head[skipped:], lines), table.delimiter, skipped, table.is_spaced)
    return table, (_checked(row, table) for row in rows)


def _rows(lines: Iterator[str], delimiter: str, skipped: int = 0, is_spaced: bool = False) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        first = skipped + reader.line_num + 1
        try:
            if any(map(str.strip, cells := next(reader))):
                yield Row(first, cells)
        except StopIteration:
            return
        except csv.Error as error:
            yield Row(first, [], f"Lines {first} to {skipped + reader.line_num} are not valid CSV: {error}")


def _checked(row: Row, table: Table) -> Row:
    """Some programs drop a row's empty cells at the end, and some add more."""
    if row.problem or (table.column < len(row.cells) and not any(row.cells[table.width :])):
        return row._replace(cells=(row.cells + [""] * table.width)[: table.width])
    problem = (
        f"The row has {len(row.cells)} cells, not {table.width}; is a {table.delimiter!r} in it unquoted?"
    )
    return row._replace(cells=(row.cells + [""] * table.width)[: table.width], problem=problem)


def _with_header(head: list[str], names: tuple[str, ...], delimiters: str) -> tuple[Table, int]:
    """The table, and the lines up to the end of its header: the first row that names the column."""
    found = []
    for number, line in enumerate(head, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            labels = [cell.strip().lower() for cell in cells]
            if columns := [labels.index(name.lower()) for name in names if name.lower() in labels]:
                found.append(
                    (number, cells, delimiter if len(cells) > 1 else _NO_DELIMITER, sorted(set(columns)))
                )
    if not found:
        raise JobError(
            f"no header with a column {' or '.join(names)} is in its first {_HEAD_LINES} lines; "
            "pass --field NAME or, for a file without a header, --field NUMBER (from 0)"
        )
    # A title may be that very word, but it stands alone.
    number, cells, delimiter, columns = min(found, key=lambda one: (sum(map(bool, one[1])) == 1, one[0]))
    if len(columns) > 1:
        raise JobError(
            f"both {cells[columns[0]]!r} and {cells[columns[1]]!r} could hold the text; pass --field"
        )
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    return Table(list(map(str.strip, cells)), delimiter, columns[0], len(cells), is_spaced), number


def _without_header(head: list[str], column: int, delimiters: str) -> Table:
    tables = []
    for delimiter in delimiters:
        widths = {len(row.cells) for row in _rows(iter(head), delimiter) if not row.problem}
        if len(widths) == 1 and (width := widths.pop()) > max(column, 1):
            tables.append(Table(None, delimiter, column, width))
    if len(tables) == 1:
        return tables[0]
    if not tables and column == 0 and not any(mark in line for line in head for mark in delimiters):
        return Table(None, _NO_DELIMITER, 0, 1)
    if len(delimiters) == 1:
        return Table(
            None,
            delimiters,
            column,
            max((len(row.cells) for row in _rows(iter(head), delimiters)), default=1),
        )
    raise JobError("its delimiter is not clear from its first lines; pass --delimiter")


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return (
        f"'{cell}"
        if re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", cell)
        else cell
    )
