"""A record's result, or its error, as it stands in the output file."""

import base64
import csv
import io
from typing import Any

import orjson

from deployments.batch import tables
from deployments.batch.records import Record, Source
from deployments.protocols.sagemaker import recordio
from deployments.protocols.sagemaker.bodies import json_line
from deployments.shared.serialization import dumps, loads

RESULT = "SageMakerOutput"


def heading(source: Source, join: bool) -> bytes:
    table = source.table
    return _row([*table.header, RESULT, "error"], table) if join and table and table.header else b""


def render(source: Source, join: bool, record: Record, result: bytes | None, error: str | None) -> bytes:
    """`result` is JSON text, which passes through unchanged."""
    failure = {"error": error, "at": record.place}
    if source.format == "recordio":
        return recordio.frame(
            base64.b64decode(loads(result)) if result else recordio.error_record(dumps(failure).decode())
        )
    if join and source.table:
        return _row([*record.original, _cell(result) if result else "", error or ""], source.table)
    output = orjson.Fragment(result) if result else failure
    if not join:
        return json_line(output)
    return json_line(
        (record.original if isinstance(record.original, dict) else {"SageMakerInput": record.original})
        | {RESULT: output}
    )


def _cell(result: bytes) -> str:
    """A lone text as itself, and anything else as JSON."""
    value: Any = loads(result)
    while isinstance(value, list | dict) and len(value) == 1:
        (value,) = value.values() if isinstance(value, dict) else value
    return value if isinstance(value, str) else result.decode()


def _row(cells: list[str], table: tables.Table) -> bytes:
    text = io.StringIO()
    delimiter = "," if table.width == 1 else table.delimiter
    csv.writer(text, delimiter=delimiter).writerow(map(tables.as_text, cells))
    return text.getvalue().encode()
