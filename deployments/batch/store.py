"""One output file in the making, kept so that a job can go on after any crash.

Beside the output, `.headrace/<name>/` holds `job.json` and the finished parts. A part is named by the
records in it and its checksum, so a torn one is noticed, and nothing is ever appended: object stores cannot.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from deployments.batch.errors import JobError

FORMAT_VERSION = 1
STATE_FOLDER = ".headrace"
_PART = re.compile(r"(\d+)-(\d+)-(\d+)-([0-9a-f]+)\.part")  # first record, records, failures, checksum
_DIFFERENCES = {"input": "input", "options": "set of options", "model": "model or revision"}


def checksum(files: Any, path: str) -> str:
    digest = hashlib.sha256()
    with files.open(path, "rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()


class Store:
    def __init__(self, files: Any, root: str, name: str, identity: dict[str, Any], overwrite: bool) -> None:
        """`files` is an fsspec file system. `identity` has the keys of `_DIFFERENCES`."""
        self.path, self._folder = f"{root}/{name}.out", f"{root}/{STATE_FOLDER}/{name}.out"
        self._files, self._identity = files, {"format": FORMAT_VERSION, **identity}
        self.num_records = self.num_failed = 0
        self.is_done = False
        self._parts: list[str] = []
        try:
            self._resume()
        except JobError as error:
            if not overwrite:
                raise JobError(f"{error}; pass --overwrite to start again") from None
            self._remove(self.path, self._folder)
            self._resume()

    def append(self, content: bytes, num_records: int, num_failed: int) -> None:
        digest = hashlib.sha256(content).hexdigest()[:16]
        name = f"{self.num_records:012}-{num_records}-{num_failed}-{digest}.part"
        self._files.pipe_file(f"{self._folder}/{name}", content)
        self._count(name, num_records, num_failed)

    def finish(self) -> None:
        """The output appears whole or not at all."""
        whole, digest = f"{self._folder}/whole", hashlib.sha256()
        with self._files.open(whole, "wb") as stream:
            for name in self._parts:
                stream.write(content := self._files.cat_file(f"{self._folder}/{name}"))
                digest.update(content)
        self._write(
            "done.json",
            {"output": digest.hexdigest(), "records": self.num_records, "failed": self.num_failed},
        )
        self._files.makedirs(self.path.rpartition("/")[0], exist_ok=True)
        self._files.mv(whole, self.path)
        self._remove(*(f"{self._folder}/{name}" for name in self._parts))

    def _resume(self) -> None:
        job, done = self._read("job.json"), self._read("done.json")
        if job and job.get("format") != FORMAT_VERSION:
            raise JobError(
                f"{self._folder} is in format {job.get('format')}, and this release reads {FORMAT_VERSION}"
            )
        for key, what in _DIFFERENCES.items():
            if job and job.get(key) != self._identity[key]:
                raise JobError(f"{self.path} was begun with another {what}")
        if self._files.exists(self.path):
            if not job or done.get("output") != checksum(self._files, self.path):
                raise JobError(f"{self.path} exists, and is not as this job wrote it")
            self.is_done, self.num_records, self.num_failed = True, done["records"], done["failed"]
            return
        if not job:
            self._remove(self._folder)
            self._files.makedirs(self._folder, exist_ok=True)
            self._write("job.json", self._identity)
        for name, first, count, failed, digest in self._listed():
            if first == self.num_records and checksum(self._files, f"{self._folder}/{name}").startswith(
                digest
            ):
                self._count(name, count, failed)
            else:
                self._remove(f"{self._folder}/{name}")

    def _listed(self) -> Iterator[tuple[str, int, int, int, str]]:
        for path in sorted(self._files.ls(self._folder, detail=False)):
            if part := _PART.fullmatch(path.rpartition("/")[2]):
                yield part[0], int(part[1]), int(part[2]), int(part[3]), part[4]

    def _count(self, name: str, num_records: int, num_failed: int) -> None:
        self._parts.append(name)
        self.num_records, self.num_failed = self.num_records + num_records, self.num_failed + num_failed

    def _read(self, name: str) -> dict[str, Any]:
        """Empty if it is missing, or was torn as it was written."""
        try:
            return json.loads(self._files.cat_file(f"{self._folder}/{name}"))
        except (FileNotFoundError, ValueError):
            return {}

    def _write(self, name: str, value: dict[str, Any]) -> None:
        self._files.pipe_file(f"{self._folder}/{name}", json.dumps(value).encode())

    def _remove(self, *paths: str) -> None:
        """One by one: `rm` would read brackets in a name as a pattern."""
        for path in paths:
            for file in self._files.find(path):
                self._files.rm_file(file)
