"""The parsers that we wrote take any input: they give a call or one of our errors, and nothing else."""

import json
from contextlib import suppress

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.protocols import cohere
from deployments.protocols.caikit import methods
from deployments.protocols.open_inference import binary, grpc, rest
from deployments.protocols.open_inference.infer import infer_call
from deployments.protocols.openai.chat import ChatCall
from deployments.protocols.openai.completions import CompletionCall
from deployments.protocols.openai.embeddings import EmbeddingsCall
from deployments.protocols.protobuf import message_class, parse
from deployments.protocols.sagemaker import bodies, recordio
from deployments.protocols.sagemaker.payloads import payload_call
from deployments.shared.cards import Head
from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError
from deployments.shared.serialization import DTYPES, Tensor, decode_tensor, tensor_bytes
from tests.cards import card

CATALOG = Catalog([card(), card("qa", task="question-answering", head=Head.SPAN)])
Request = message_class("inference.ModelInferRequest")
RAW = b"\x02\x00\x00\x00hi"
TENSOR = {"name": "args", "datatype": "BYTES", "shape": [1]}
HEADER = json.dumps({"inputs": [TENSOR | {"parameters": {"binary_data_size": len(RAW)}}]}).encode()
RECORD = recordio.frame(
    recordio.Record(features={"source": {"int32_tensor": {"values": [4, 5]}}}).SerializeToString()
)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**64 - 1)
    | st.floats(-2, 2)
    | st.sampled_from(["", "a", "BYTES", "raw", "base64"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "a"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 4)) :]


@st.composite
def altered(draw, value):
    """With one value, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 3)) == 0:
        return draw(values)
    key, copy = (
        draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))),
        value.copy(),
    )
    copy[key] = draw(altered(value[key]))
    return copy


@settings(max_examples=500)
@given(
    damaged(HEADER + RAW),
    st.sampled_from([str(len(HEADER)), "0", "-1", "²", "9" * 5000, None]),
    damaged(RECORD * 2),
    damaged(Request(inputs=[TENSOR], raw_input_contents=[RAW]).SerializeToString()),
)
def test_binary_bodies(body, length, records, message):
    with suppress(HeadraceError):
        assert infer_call(rest.parse_request(*binary.split_body(body, length)), card(), "gen").request.inputs
    with suppress(HeadraceError):
        for _, call in bodies.read_body(records, recordio.MEDIA_TYPE, card(), "djl", None).records:
            assert call().request.inputs
    with suppress(HeadraceError):
        assert infer_call(grpc.parse_request(parse(Request, message)), card(), "gen").request.inputs


def caikit(name):
    method = methods.HttpMethod(name)
    return lambda body: method.call(method.fields(body), body, CATALOG)


CASES = [
    (
        lambda body: CompletionCall(body, CATALOG),
        {
            "model": "gen",
            "prompt": ["a"],
            "n": 1,
            "stop": ["a"],
            "logit_bias": {"1": 1},
            "logprobs": 1,
            "stream_options": {"include_usage": True},
        },
    ),
    (
        lambda body: ChatCall(body, CATALOG),
        {
            "messages": [{"role": "user", "name": "a", "content": [{"type": "text", "text": "a"}]}],
            "top_logprobs": 0,
            "response_format": {"type": "text"},
        },
    ),
    (lambda body: EmbeddingsCall(body, CATALOG), {"input": ["a"], "encoding_format": "float"}),
    (
        lambda body: cohere.RerankCall(body, CATALOG),
        {"model": "qa", "query": "a", "documents": [{"text": "a"}]},
    ),
    (
        lambda body: payload_call(body, card(), "lmi"),
        {"inputs": "a", "stream": True, "parameters": {"details": True, "num_return_sequences": 1}},
    ),
    (
        lambda body: payload_call(body, card(), "djl"),
        {"text_inputs": ["a"], "num_beams": 2, "num_return_sequences": 2},
    ),
    (
        lambda body: payload_call(body, card(), "djl"),
        {"instances": [{"data": "a", "configuration": {"a": False}}]},
    ),
    (
        lambda body: payload_call(body, CATALOG.find("qa"), "djl"),
        {"question": ["a"], "context": "a", "task": None},
    ),
    (
        caikit("TextGenerationTask"),
        {
            "model_id": "gen",
            "inputs": "a",
            "parameters": {
                "seed": 1,
                "stop_sequences": ["a"],
                "exponential_decay_length_penalty": {"decay_factor": 2},
            },
        },
    ),
    (caikit("RerankTask"), {"model_id": "qa", "inputs": {"query": "a", "documents": [{"text": "a"}]}}),
    (
        lambda body: infer_call(rest.parse_request(body), card(), "gen"),
        {
            "id": "a",
            "parameters": {"content_type": "str", "timeout": 1},
            "outputs": [{"name": "a"}],
            "inputs": [TENSOR | {"data": ["a"], "parameters": {"content_type": "str"}}],
        },
    ),
]


@settings(max_examples=2000)
@given(st.data(), st.sampled_from(CASES))
def test_json_bodies(data, case):
    parse_body, good = case
    assert parse_body(dict(good)).request.inputs
    with suppress(HeadraceError):
        if isinstance(body := data.draw(altered(good)), dict):
            parse_body(body)


@given(st.lists(st.binary(max_size=9), max_size=4), st.sampled_from(list(DTYPES)))
def test_raw_tensors_round_trip(elements, datatype):
    for kind, data in (("BYTES", elements), (datatype, np.arange(len(elements)).astype(DTYPES[datatype]))):
        raw = tensor_bytes(Tensor("t", kind, (len(data),), data))
        assert list(
            decode_tensor({"name": "t", "datatype": kind, "shape": [len(data)]}, raw=raw).data
        ) == list(data)
