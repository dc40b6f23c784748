"""Serve configs for the `headrace` command: one that is given, or the shipped one with other settings."""

import socket
import sys
from pathlib import Path
from typing import Any

import yaml

from deployments.shared.errors import ConfigError

Config = dict[str, Any]
SHIPPED = Path(__file__).parent.parent / "configs"


def read_config(path: Path) -> Config:
    try:
        config = yaml.safe_load(path.read_bytes())
        settings_of(config)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} cannot be read: {' '.join(str(error).split())}") from None
    except (KeyError, IndexError, TypeError):
        raise ConfigError(f"{path} has no application with `args`; see {SHIPPED / 'prod.yaml'}") from None
    return config


def shipped_config() -> Config:
    return read_config(SHIPPED / ("prod.yaml" if sys.platform == "linux" else "macos.yaml"))


def config_with(settings: dict[str, Any]) -> Config:
    config = shipped_config()
    config["applications"][0]["args"] = settings
    return config


def settings_of(config: Config) -> dict[str, Any]:
    return config["applications"][0]["args"]


def listen_on(config: Config, host: str | None, port: int | None, grpc_port: int | None) -> None:
    """None keeps what the config says."""
    for section, key, value in (
        ("http_options", "host", host),
        ("http_options", "port", port),
        ("grpc_options", "port", grpc_port),
    ):
        if value is not None:
            config.setdefault(section, {})[key] = value


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
