"""An input file as records, each of which is a payload for `/invocations` or the reason that it is none."""

import dataclasses
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from deployments.batch import tables
from deployments.batch.errors import JobError
from deployments.batch.tables import Table
from deployments.protocols.sagemaker import recordio
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.serialization import as_object, dumps, loads

FORMATS = {
    "jsonl": (".jsonl", ".ndjson", ".jsonlines", ".json"),
    "text": (".txt", ".text"),
    "csv": (".csv", ".tsv"),
    "recordio": (".rec", ".pbr", ".recordio"),
}
MAX_RECORD_CHARACTERS = 2**21


@dataclass(frozen=True)
class Options:
    """All that decides a job's output, besides its input and its model."""

    format: str | None = None
    field: str | None = None
    delimiter: str | None = None
    encoding: str = "utf-8-sig"
    join: bool = False
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)


class Record(NamedTuple):
    place: str  # such as "line 7"
    original: Any  # for joining
    payload: bytes = b""
    error: str | None = None


class Source(NamedTuple):
    format: str
    records: Iterator[Record]
    table: Table | None = None


def format_of(name: str, options: Options) -> str:
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    if found := options.format or next(
        (kind for kind, suffixes in FORMATS.items() if suffix in suffixes), None
    ):
        return found
    raise JobError(f"its name does not tell its format; pass --format ({', '.join(FORMATS)})")


def read(stream: IO[bytes], name: str, options: Options) -> Source:
    kind = format_of(name, options)
    if kind == "recordio":
        if options.join or options.field or options.parameters:
            raise JobError("--join, --field and --parameters do not apply to RecordIO")
        return Source(kind, _frames(stream))
    # A byte that is not of the encoding fails its own record, later.
    lines = _lines(io.TextIOWrapper(stream, options.encoding, "surrogateescape", newline=None))
    if kind == "csv":
        table, rows = tables.read(lines, options.field, options.delimiter)
        return Source(kind, (_row_record(row, table, options) for row in rows), table)
    if kind == "text" and options.field:
        raise JobError("--field does not apply to lines of text")
    parse = _json_record if kind == "jsonl" else lambda line, _: _text_record(line.rstrip(), options)
    return Source(
        kind, (_guarded(f"line {n}", line, parse, options) for n, line in enumerate(lines, 1) if line.strip())
    )


def _lines(text: IO[str]) -> Iterator[str]:
    """A line past the limit is cut just past it, so that it fails without being held whole."""
    is_first = True
    while line := (rest := text.readline(MAX_RECORD_CHARACTERS + 2)):
        if is_first and "\0" in line[:4]:
            raise JobError("it looks like UTF-16 and not UTF-8; pass --encoding utf-16")
        is_first = False
        while len(line) > MAX_RECORD_CHARACTERS and rest and not rest.endswith("\n"):
            rest = text.readline(MAX_RECORD_CHARACTERS)
        yield line


def _guarded(place: str, given: str, parse: Any, options: Options) -> Record:
    original: Any = given.removesuffix("\n")
    try:
        _require_text(original)
        original, payload = parse(original, options)
        return Record(place, original, dumps(payload))
    except InvalidRequest as error:
        return Record(place, _printable(original[:1000]), error=str(error))


def _require_text(text: str) -> None:
    if len(text) > MAX_RECORD_CHARACTERS:
        raise InvalidRequest(f"The record is longer than {MAX_RECORD_CHARACTERS} characters")
    if _printable(text) != text:
        raise InvalidRequest("The record is not valid in the file's encoding; see --encoding")


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _text_record(text: str, options: Options) -> tuple[Any, Any]:
    return text, {"inputs": text, "parameters": options.parameters}


def _json_record(line: str, options: Options) -> tuple[Any, Any]:
    value = loads(line, "The line")
    if options.field:
        if options.field not in as_object(value, "The line"):
            raise InvalidRequest(f"The line has no field {quoted(options.field)}")
        return value, {"inputs": value[options.field], "parameters": options.parameters}
    payload = value if isinstance(value, dict) else {"inputs": value}
    if "text_inputs" in payload:
        return value, options.parameters | payload
    return value, payload | {
        "parameters": options.parameters | as_object(payload.get("parameters") or {}, "'parameters'")
    }


def _row_record(row: tables.Row, table: Table, options: Options) -> Record:
    place, cells = f"line {row.line}", list(map(_printable, row.cells))
    if row.problem:
        return Record(place, cells, error=row.problem)
    return _guarded(place, row.cells[table.column] + "\n", _text_record, options)._replace(original=cells)


def _frames(stream: IO[bytes]) -> Iterator[Record]:
    number = 0
    try:
        for number, payload in enumerate(recordio.read_frames(stream), 1):
            yield Record(f"record {number}", None, payload)
    except InvalidRequest as error:
        yield Record(f"record {number + 1}", None, error=f"{error}; nothing after it can be read")
