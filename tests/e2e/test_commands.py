import json

import httpx
import pytest

from devtools.server import Server, load_config
from tests.checkpoints import reference_text
from tests.e2e.support import CAIKIT, PROMPT, events, headrace, reflected


def test_the_config_without_haproxy(tiny):
    expected = reference_text(tiny("gpt2"), PROMPT, max_new_tokens=20)
    with Server(load_config("macos", models=[{"name": "tiny", "model": tiny("gpt2")}], kafka=None)) as server:
        server.wait_ready()
        body = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0, "stream": True}
        chunks = events(httpx.post(f"{server.url}/v1/completions", json=body))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
        messages = reflected(server.grpc_address, CAIKIT).ServerStreamingTextGenerationTaskPredict(
            "tiny", text=PROMPT
        )
        assert "".join(message.generated_text for message in messages) == expected


def test_a_start_that_fails_ends_with_its_cause():
    with Server(load_config(models=[{"model": "/no/such/folder"}]), program="headrace") as server:
        assert server.process.wait(120) == 1
        assert server.log.splitlines()[-1].startswith(
            "headrace: Model 'folder' cannot be served from '/no/such/folder'"
        )
        assert "Traceback" not in server.log


@pytest.mark.long
def test_a_job_with_no_server_starts_its_own(tiny, tmp_path):
    (tmp_path / "a.txt").write_text(PROMPT)
    unstarted = Server(load_config())
    result = headrace(
        "transform", "a.txt", "out", "--model", tiny("gpt2"), cwd=tmp_path, env=unstarted.environment
    )
    assert (result.returncode, "one is started for this job" in result.stderr) == (0, True), result.stderr[
        -3000:
    ]
    (reply,) = json.loads((tmp_path / "out" / "a.txt.out").read_text())
    assert reply["generated_text"] == PROMPT + reference_text(tiny("gpt2"), PROMPT, max_new_tokens=20)
