"""Python environments for clients and peers whose pins clash with ours. Each is built once, and cached."""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from devtools.paths import BIN, CACHE


def environment(name: str, *steps: Sequence[str]) -> Path:
    """The environment's `python`. Each step is the arguments of one `uv pip install`."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr((sys.version, steps)).encode()).hexdigest()[:12]}"
    python, built = folder / "bin" / "python", folder / ".built"
    if not built.exists():
        shutil.rmtree(folder, ignore_errors=True)
        _uv("venv", "--python", sys.executable, str(folder))
        for step in steps:
            _uv("pip", "install", "--python", str(python), *step)
        built.touch()
    return python


def _uv(*arguments: str) -> None:
    subprocess.run([BIN / "uv", "--quiet", *arguments], check=True, cwd=Path(__file__).parent)
