"""The command's calls on a running server."""

import asyncio
import os
import time
from typing import Any

import httpx

from deployments.batch.errors import ServerError
from deployments.batch.records import Record
from deployments.protocols.sagemaker import bodies, recordio
from deployments.shared.serialization import loads
from deployments.shared.settings import KEY_VARIABLE

PATIENCE_S = 600
Outcome = tuple[bytes | None, str | None]  # the result as JSON text, or the error


def headers() -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if (key := os.getenv(KEY_VARIABLE, "").strip()) else {}


def server_status(url: str) -> dict[str, Any] | None:
    """None if nothing listens there."""
    try:
        response = httpx.get(f"{url}/v1/status", headers=headers(), timeout=60)
    except httpx.ConnectError:
        return None
    except httpx.HTTPError as error:
        raise ServerError(f"{url} does not answer: {error}") from None
    if response.is_error:
        raise ServerError(f"{url} answers {response.status_code}: {response.text[:300].strip()}")
    return response.json()


class Client:
    def __init__(self, url: str, model: str) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self.http = httpx.AsyncClient(
            base_url=url, headers=headers(), timeout=httpx.Timeout(None, connect=30), limits=limits
        )
        self._path = f"/v1/transform/{model}"
        self.num_replicas = 1

    async def run(self, records: list[Record], is_recordio: bool) -> list[Outcome]:
        """For records without an error."""
        if not records:
            return []
        content = b"".join(
            recordio.frame(record.payload) if is_recordio else record.payload + b"\n" for record in records
        )
        response = await self._post(content, recordio.MEDIA_TYPE if is_recordio else bodies.JSON_LINES)
        if response.status_code == 413:
            if len(records) == 1:
                return [(None, response.json()["error"])]
            return [outcome for record in records for outcome in await self.run([record], is_recordio)]
        if response.is_error:
            raise ServerError(f"The server answers {response.status_code}: {response.text[:300]}")
        self.num_replicas = max(int(response.headers["x-headrace-replicas"]), 1)
        return [
            (line[1:], None) if line[:1] == b"R" else (None, loads(line[1:]))
            for line in response.content.splitlines()
        ]

    async def _post(self, content: bytes, media_type: str) -> httpx.Response:
        """Waits out a restart of the server, or of a model."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                response = await self.http.post(
                    self._path, content=content, headers={"Content-Type": media_type}
                )
                if response.status_code < 500 and response.status_code != 429:
                    return response
                cause = response.text[:300]
            except httpx.TransportError as error:
                cause = repr(error)
            if time.monotonic() > deadline:
                raise ServerError(f"The server has failed for {PATIENCE_S} s: {cause}")
            await asyncio.sleep(1)
