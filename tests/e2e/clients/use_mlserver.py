"""MLServer's own types, codecs and stubs, over REST and gRPC."""

import importlib.util
import json
import sys
import urllib.request

import grpc
from mlserver.codecs import NumpyCodec
from mlserver.grpc import converters, dataplane_pb2, dataplane_pb2_grpc
from mlserver.types import InferenceResponse

# The package's own __init__ imports its server, and so torch and TensorFlow. The codecs need neither.
sys.modules["mlserver_huggingface"] = importlib.util.module_from_spec(
    importlib.util.find_spec("mlserver_huggingface")
)
HuggingfaceRequestCodec = importlib.import_module("mlserver_huggingface.codecs").HuggingfaceRequestCodec

url, address, model, prompt, embedder = sys.argv[1:]
stub = dataplane_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(address))


def rest(name, **arguments):
    body = HuggingfaceRequestCodec.encode_request(arguments, use_bytes=False).model_dump_json().encode()
    return InferenceResponse.model_validate_json(
        urllib.request.urlopen(f"{url}/v2/models/{name}/infer", body).read()
    )


def message(name, raw=False, **arguments):
    request = HuggingfaceRequestCodec.encode_request(arguments)
    return converters.ModelInferRequestConverter.from_types(request, name, use_raw=raw)


def read(response):
    return converters.ModelInferResponseConverter.to_types(response)


greedy = {"args": [prompt], "generate_kwargs": {"max_new_tokens": 12, "do_sample": False}}
responses = [
    rest(model, **greedy),
    *(read(stub.ModelInfer(message(model, raw, **greedy))) for raw in (False, True)),
]
vectors = [
    rest(embedder, array_inputs=[prompt, "b"]),
    read(stub.ModelInfer(message(embedder, array_inputs=[prompt, "b"]))),
]
report = {
    "replies": [HuggingfaceRequestCodec.decode_response(response) for response in responses],
    "vectors": [NumpyCodec.decode_output(response.outputs[0]).tolist() for response in vectors],
    "platform": stub.ModelMetadata(dataplane_pb2.ModelMetadataRequest(name=model)).platform,
}
print(json.dumps(report))
