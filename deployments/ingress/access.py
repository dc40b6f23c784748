"""Who may call: the API key and, for a server on loopback, the caller's address."""

import hashlib
import hmac
import ipaddress
import os
import re
import time
from collections.abc import Iterable
from urllib.parse import unquote

import ray

from deployments.shared.errors import Forbidden, Unauthenticated
from deployments.shared.settings import KEY_VARIABLE

_NODES_FRESH_FOR_S = 5


def key_digest() -> bytes | None:
    """The builder hands this to every replica, so that a node without the variable is no open door."""
    key = os.getenv(KEY_VARIABLE, "").strip()
    return hashlib.sha256(key.encode()).digest() if key else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    def __init__(self, digest: bytes | None, is_private: bool) -> None:
        self._digest, self._is_private = digest, is_private
        self._own_hosts, self._listed_at = {"127.0.0.1", "::1"}, -float(_NODES_FRESH_FOR_S)

    def check_key(self, offers: Iterable[str]) -> None:
        """`offers` are the values of `Authorization` and of SageMaker's custom attributes."""
        digest = self._digest or key_digest()
        keys = (re.sub(r"(?i)^bearer\s+", "", offer.strip()).encode() for offer in offers)
        if digest and not any(hmac.compare_digest(hashlib.sha256(key).digest(), digest) for key in keys):
            raise Unauthenticated("Send the API key as `Authorization: Bearer KEY`")

    def check_peer(self, peer: str) -> None:
        """Ray opens its gRPC ports on every interface, whatever the host in the config."""
        host = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]").removeprefix("::ffff:")
        if not self._is_private or host in self._own_hosts:
            return
        # A proxy on another node of the cluster forwards what came to its own loopback.
        if time.monotonic() - self._listed_at > _NODES_FRESH_FOR_S:
            self._own_hosts = {
                "127.0.0.1",
                "::1",
                *(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]),
            }
            self._listed_at = time.monotonic()
        if host not in self._own_hosts:
            raise Forbidden("This server takes calls on loopback only")
