"""Runs each example in the docs that talks to a server."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from devtools.paths import BIN, ROOT
from tests.e2e.clients import environments
from tests.e2e.support import QUIET_CLIENTS

EXAMPLES = [
    pytest.param(language, code, id=f"{page.stem}-{number}")
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    for number, (language, code) in enumerate(re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S))
    if "127.0.0.1:" in code
]


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(server, real_broker, tmp_path, language, code):
    if "grpcurl" in code and not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed")
    addresses = {"8000": server.url[7:], "9000": server.grpc_address, "9092": real_broker.address}
    code = re.sub(r"127\.0\.0\.1:(\d+)", lambda found: addresses[found[1]], code).replace(
        "curl 127", "curl -fsS 127"
    )
    python = environments.openllm() if "import openllm" in code else sys.executable
    environment = os.environ | QUIET_CLIENTS | {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    command = ["sh", "-ec", code] if language == "sh" else [python, "-c", code]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, bool(result.stdout.strip())) == (0, True), result.stderr[-2000:]
