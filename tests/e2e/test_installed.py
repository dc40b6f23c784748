"""The product as it is installed, away from the checkout."""

import json
import os
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from devtools.paths import BIN, ROOT
from devtools.server import Server, load_config
from tests.checkpoints import reference_text
from tests.e2e.support import CAIKIT, PROMPT, reflected
from tests.kafka.support import Topics

pytestmark = pytest.mark.long
RECORD = b'{"inputs":[{"name":"args","shape":[1],"datatype":"BYTES","data":["ml server cant do bytes yet"]}]}'


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Installs into one new environment, in place of what was there, and returns its programs' folder."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([BIN / "uv", "venv", "-q", "--python", sys.executable, folder], check=True)

    def run(source):
        options = ["--python", folder / "bin" / "python", "--reinstall-package", "headrace"]
        subprocess.run([BIN / "uv", "pip", "install", "-q", *options, source], check=True, cwd=folder)
        return folder / "bin"

    return run


def away_from_the_checkout(folder, command, **environment):
    server = Server(load_config(), environment)
    server.folder, server.command = folder, command(server)
    # Without bytecode, each of a dozen processes would compile Ray and torch anew.
    server.environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return server


def test_a_wheel_serves_an_mlserver_folder(install, real_broker, tmp_path):
    subprocess.run([BIN / "uv", "build", "-q", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    programs = install(next(tmp_path.glob("*.whl")))
    extra = {"task": "text-generation", "pretrained_model": "distilgpt2"}
    model = {
        "name": "transformer",
        "implementation": "mlserver_huggingface.HuggingFaceRuntime",
        "parameters": {"extra": extra},
    }
    (tmp_path / "model-settings.json").write_text(json.dumps(model))
    server = away_from_the_checkout(tmp_path, lambda _: [programs / "headrace", "serve", "."])
    with closing(Topics(real_broker)) as topics:
        settings = {"debug": True, "kafka_enabled": True, "kafka_servers": real_broker.address}
        settings |= {"kafka_topic_input": topics.input, "kafka_topic_output": topics.output}
        ports = {"http_port": server.port, "grpc_port": server.grpc_port, "metrics_port": server.metrics_port}
        (tmp_path / "settings.json").write_text(json.dumps(settings | ports))
        with server:
            server.wait_ready()
            topics.send(RECORD, model="transformer")
            assert topics.texts(1)[0].startswith("ml server cant do bytes yet")
            assert (
                reflected(server.grpc_address, CAIKIT)
                .TokenizationTaskPredict("transformer", text="a")
                .token_count
                == 1
            )


def test_an_install_from_git_meets_sagemakers_contract(install, tiny, tmp_path):
    programs = install(f"git+file://{ROOT}")
    server = away_from_the_checkout(
        tmp_path,
        lambda _: [ROOT / "deploy" / "entrypoint.sh", "serve"],
        PATH=f"{programs}:{os.environ['PATH']}",
        HEADRACE_MODEL=tiny("gpt2"),
    )
    server.environment |= {
        "SAGEMAKER_BIND_TO_PORT": str(server.port),
        "HEADRACE_GRPC_PORT": str(server.grpc_port),
        "HEADRACE_HOST": "127.0.0.1",
    }
    with server:
        server.wait_ready("/ping")
        (reply,) = httpx.post(f"{server.url}/invocations", json={"inputs": PROMPT}).json()
    assert reply["generated_text"] == PROMPT + reference_text(tiny("gpt2"), PROMPT, max_new_tokens=20)
