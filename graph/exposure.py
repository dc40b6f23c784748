"""Checks what Serve's own options expose, against the settings."""

import os
from typing import Any

from deployments.ingress.access import Access, is_loopback, key_digest
from deployments.shared.errors import ConfigError
from deployments.shared.settings import KEY_VARIABLE, Settings

# HAProxy cuts a connection after each of these, with its defaults here.
_PROXY_LIMITS = {"RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": 120, "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": 3600}


def check_exposure(http: Any, settings: Settings) -> Access:
    """`http` is Serve's `http_options`."""
    is_private, digest = is_loopback(http.host), key_digest()
    if not (is_private or digest or settings.ingress.allow_public_without_key):
        raise ConfigError(
            f"The server would listen on {http.host} with no API key: set {KEY_VARIABLE}, "
            "or the setting ingress.allow_public_without_key"
        )
    if os.getenv("RAY_SERVE_ENABLE_HA_PROXY") == "1":
        if tls := [name for name, value in http if name.startswith("ssl_") and value]:
            raise ConfigError(
                f"http_options.{tls[0]} has no effect behind HAProxy; put configs/tls.cfg in front"
            )
        for variable, default in _PROXY_LIMITS.items():
            if float(os.getenv(variable, default)) < settings.longest_request_s:
                raise ConfigError(
                    f"{variable} must be at least longest_request_s, {settings.longest_request_s:g}"
                )
    return Access(digest, is_private)
