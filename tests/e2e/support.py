import json
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import boto3
import grpc
import numpy as np
from botocore.config import Config
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from devtools.paths import BIN
from tests.e2e.clients import environments

QUESTION = "At what temperature does liquid Nitrogen boil?"
CAIKIT = "caikit.runtime.Nlp.NlpService"
KEY = "open-sesame"
PROMPT = "The history of the town begins"
QUIET_CLIENTS = {
    "BENTOML_DO_NOT_TRACK": "True",
    "OPENLLM_DO_NOT_TRACK": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def events(response):
    """The JSON of each server-sent event."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


class _WithMetadata(grpc.StreamStreamClientInterceptor):
    def __init__(self, metadata):
        self._metadata = metadata

    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=self._metadata), requests)


def reflected(address, service, channel=None, metadata=()):
    """A service's methods, known only through reflection. Each takes its request's fields."""
    channel = channel or grpc.insecure_channel(address)
    pool = DescriptorPool(
        ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, _WithMetadata(metadata)))
    )

    def stub(method):
        request, reply = map(GetMessageClass, (method.input_type, method.output_type))
        call = (channel.unary_stream if method.server_streaming else channel.unary_unary)(
            f"/{service}/{method.name}", request.SerializeToString, reply.FromString
        )
        return lambda model=None, timeout=120, **fields: call(
            request(**fields), timeout, [*metadata, *([("mm-model-id", model)] if model else [])]
        )

    return SimpleNamespace(
        **{method.name: stub(method) for method in pool.FindServiceByName(service).methods}
    )


def run_client(name, *arguments):
    """Runs `clients/use_<name>.py` in that client's own environment, and returns the JSON that it prints."""
    script = Path(__file__).parent / "clients" / f"use_{name}.py"
    with tempfile.TemporaryDirectory() as home:
        result = subprocess.run(
            [getattr(environments, name)(), script, *map(str, arguments)],
            env=os.environ | QUIET_CLIENTS | {"HOME": home, "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def sagemaker_runtime(url):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
    config = Config(retries={"total_max_attempts": 1}, read_timeout=300)
    return boto3.client("sagemaker-runtime", "us-east-1", endpoint_url=url, config=config, **keys)


def triton_input(module, name, values):
    tensor = module.InferInput(name, [len(values)], "BYTES")
    tensor.set_data_from_numpy(np.array([value.encode() for value in values], object))
    return tensor


def headrace(*arguments, **options):
    return subprocess.run([BIN / "headrace", *map(str, arguments)], capture_output=True, text=True, **options)
