"""Streams that last for minutes."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from devtools.cluster import Cluster
from devtools.processes import wait_until
from devtools.server import load_config
from tests.checkpoints import GPT2, reference_text
from tests.e2e.support import CAIKIT, PROMPT, events, reflected

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]


def test_streams_outlast_a_long_wait_and_the_replacement_of_their_ingress():
    """The model is frozen for longer than HAProxy's default of 120 s after the reload."""
    config = load_config(models=[{"name": "gen", "model": GPT2}], kafka=None)
    config["applications"][0]["deployments"] = [{"name": "Model-gen", "health_check_timeout_s": 600}]
    expected = reference_text(GPT2, PROMPT, max_new_tokens=20)
    with Cluster(config, [["--num-cpus=2"]]) as cluster, ThreadPoolExecutor() as pool:
        cluster.wait_ready()
        caikit, (model,) = reflected(cluster.grpc_address, CAIKIT), cluster.replicas("Model-gen")
        model.suspend()
        body = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0, "stream": True}
        # Five seconds without a byte would end it, as a proxy with an idle limit would.
        over_http = pool.submit(httpx.post, f"{cluster.url}/v1/completions", json=body, timeout=5)
        over_grpc = pool.submit(
            list, caikit.ServerStreamingTextGenerationTaskPredict("gen", 600, text=PROMPT)
        )
        time.sleep(2)
        (old,) = cluster.running("Ingress")
        cluster.config["applications"][0]["deployments"].append(
            {"name": "Ingress", "ray_actor_options": {"num_cpus": 0.01}}
        )
        cluster.deploy()
        wait_until(
            lambda: [r["pid"] for r in cluster.running("Ingress")] not in ([], [old["pid"]]),
            "a new ingress",
            120,
        )
        time.sleep(150)
        model.resume()
        assert "".join(chunk["choices"][0]["text"] for chunk in events(over_http.result())) == expected
        assert "".join(message.generated_text for message in over_grpc.result()) == expected
