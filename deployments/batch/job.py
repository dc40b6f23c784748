"""Takes each input file through the model, in order, with a bounded number of records under way."""

import asyncio
import fcntl
import gzip
import hashlib
import sys
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from tqdm import tqdm

from deployments.batch import outputs, records
from deployments.batch.client import Client
from deployments.batch.errors import JobError, ServerError
from deployments.batch.records import Options, Record, Source
from deployments.batch.store import STATE_FOLDER, Store, checksum

# More than a replica's share, so that a backlog asks for one more replica until the cluster has no more.
RECORDS_PER_REPLICA = 128
# Finished batches that may wait for a slow one before them, for each batch under way.
_HELD = 4
_BATCH_BYTES = 2**20
_PART_EVERY_S, _PART_BYTES = 2, 2**23


@dataclass
class Summary:
    num_files: int = 0
    num_records: int = 0
    num_failed: int = 0
    num_resumed: int = 0
    problems: list[str] = field(default_factory=list)


class Job:
    def __init__(self, source: str, target: str, options: Options, overwrite: bool) -> None:
        try:
            (self._reader, self._source), (self._writer, self._target) = map(
                fsspec.url_to_fs, (source, target)
            )
        except (ImportError, ValueError) as error:
            raise JobError(str(error)) from None
        self._options, self._overwrite = options, overwrite
        self.summary = Summary()
        self._inputs = self._list_inputs()

    async def run(self, url: str, status: dict[str, Any], model: dict[str, Any]) -> None:
        """`status` is the server's, and `model` its entry for our model."""
        client, identity = Client(url, model["name"]), [model["fingerprint"], status["sagemaker_replies"]]
        with self._locked():
            async with aclosing(client.http):
                for path, name in self._inputs.items():
                    with self._input_errors(path):
                        # A generation batch is as slow as its longest answer.
                        await self._transform(path, name, client, identity, 16 if model["generates"] else 32)

    def _list_inputs(self) -> dict[str, str]:
        """Each file's path, and its name under the output."""
        root = self._source.rstrip("/")
        if self._reader.isfile(root):
            return {root: root.rpartition("/")[2]}
        names = {path: path[len(root) + 1 :] for path in sorted(self._reader.find(root))}
        # Hidden files, markers such as _SUCCESS, and outputs that were written beside their inputs.
        inputs = {
            path: name
            for path, name in names.items()
            if not name.endswith(".out")
            and not any(part.startswith(".") for part in name.split("/"))
            and not name.endswith("_SUCCESS")
        }
        if not inputs:
            raise JobError(f"There is no input file at {self._source}")
        return inputs

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """An object store has no locks, so there this keeps out only jobs on the same machine."""
        path = Path(self._target, STATE_FOLDER, "lock")
        if not isinstance(self._writer, LocalFileSystem):
            path = Path(
                tempfile.gettempdir(),
                f"headrace-{hashlib.sha256(self._target.encode()).hexdigest()[:16]}.lock",
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JobError(f"Another job is writing to {self._target}") from None
            yield

    @contextmanager
    def _input_errors(self, path: str) -> Iterator[None]:
        """One file's fault leaves the others to be done."""
        try:
            yield
        except ServerError:
            raise
        except (JobError, EOFError, UnicodeError, zlib.error, gzip.BadGzipFile) as error:
            self.summary.problems.append(f"{path}: {error}")

    async def _transform(
        self, path: str, name: str, client: Client, model: list[str], batch_size: int
    ) -> None:
        identity = {"input": checksum(self._reader, path), "options": asdict(self._options), "model": model}
        with self._reader.open(path, "rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if name.lower().endswith(".gz") else raw
            source = records.read(stream, name, self._options)
            store = Store(self._writer, self._target.rstrip("/"), name, identity, self._overwrite)
            self.summary.num_resumed += store.num_records
            if not store.is_done:
                with tqdm(
                    desc=name,
                    unit=" records",
                    initial=store.num_records,
                    file=sys.stderr,
                    mininterval=1 if sys.stderr.isatty() else 30,
                ) as progress:
                    await self._pump(source, store, client, batch_size, progress)
                store.finish()
        self.summary.num_files += 1
        self.summary.num_records += store.num_records
        self.summary.num_failed += store.num_failed

    async def _pump(
        self, source: Source, store: Store, client: Client, batch_size: int, progress: Any
    ) -> None:
        batches = _batches(islice(source.records, store.num_records, None), batch_size)
        under_way: deque[asyncio.Task[tuple[bytes, int, int]]] = deque()
        part = [(b"" if store.num_records else outputs.heading(source, self._options.join), 0, 0)]
        saved_at = time.monotonic()
        try:
            while True:
                window = client.num_replicas * RECORDS_PER_REPLICA // batch_size
                running = [task for task in under_way if not task.done()]
                for batch in islice(
                    batches, max(min(window - len(running), _HELD * window - len(under_way)), 0)
                ):
                    running.append(asyncio.create_task(self._answer(source, batch, client)))
                    under_way.append(running[-1])
                if not under_way:
                    break
                if not under_way[0].done():
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                while under_way and under_way[0].done():
                    part.append(under_way.popleft().result())
                    progress.update(part[-1][1])
                if (
                    time.monotonic() - saved_at > _PART_EVERY_S
                    or sum(len(content) for content, _, _ in part) > _PART_BYTES
                ):
                    if any(count for _, count, _ in part):
                        await asyncio.to_thread(_save, store, part)
                        part = []
                    saved_at = time.monotonic()
            if part:
                _save(store, part)
        finally:
            for task in under_way:
                task.cancel()

    async def _answer(self, source: Source, batch: list[Record], client: Client) -> tuple[bytes, int, int]:
        """The batch's output, its number of records, and how many of them failed."""
        answers = iter(
            await client.run([record for record in batch if not record.error], source.format == "recordio")
        )
        outcomes = [(None, record.error) if record.error else next(answers) for record in batch]
        lines = (
            outputs.render(source, self._options.join, record, *outcome)
            for record, outcome in zip(batch, outcomes, strict=True)
        )
        return b"".join(lines), len(batch), sum(result is None for result, _ in outcomes)


def _save(store: Store, part: list[tuple[bytes, int, int]]) -> None:
    contents, counts, failures = zip(*part, strict=True)
    store.append(b"".join(contents), sum(counts), sum(failures))


def _batches(source: Iterator[Record], size: int) -> Iterator[list[Record]]:
    batch, num_bytes = [], 0
    for record in source:
        batch.append(record)
        num_bytes += len(record.payload)
        if len(batch) == size or num_bytes > _BATCH_BYTES:
            yield batch
            batch, num_bytes = [], 0
    if batch:
        yield batch
