"""A task as a call in each protocol. Each is greedy, and makes the model write exactly the task's tokens."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import grpc
import orjson

from benchmarks.load import Measurement, Sender, Timing, closed_loop
from benchmarks.workload import Task
from deployments.protocols.protobuf import message_class


def measure(opened: Any, tasks: list[Any], clients: int) -> Measurement:
    """`opened` is one of the senders below."""

    async def run() -> Measurement:
        async with opened as send:
            return await closed_loop(send, tasks, clients)

    return asyncio.run(run())


def units(task: Any) -> int:
    return task.new_tokens if isinstance(task, Task) else len(task)


@asynccontextmanager
async def http(url: str, body: Callable[[Any], Any], stream: bool = False) -> AsyncIterator[Sender[Any]]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(None)
    async with aiohttp.ClientSession(
        connector=connector, timeout=timeout, headers={"Content-Type": "application/json"}
    ) as session:

        async def send(task: Any, timing: Timing) -> int:
            async with session.post(url, data=orjson.dumps(body(task))) as response:
                content = b""
                async for chunk in response.content.iter_any():
                    content = content[-4096:] + chunk
                    if stream and b"{" in chunk:
                        timing.mark()
                if response.status != 200 or b'"error":' in content or b'"details":"' in content:
                    raise Refused(response.status, content[:500])
                if isinstance(task, Task) and (usage := re.search(rb'"completion_tokens": ?(\d+)', content)):
                    return int(usage[1])
            return units(task)

        yield send


class Refused(Exception):
    pass


def openai(url: str, model: str, stream: bool = False, **options: Any) -> Any:
    fixed = {"model": model, "temperature": 0, "ignore_eos": True, "stream": stream} | options
    return http(
        f"{url}/v1/completions",
        lambda task: fixed | {"prompt": task.prompt, "max_tokens": task.new_tokens},
        stream,
    )


def embeddings(url: str, model: str) -> Any:
    return http(f"{url}/v1/embeddings", lambda texts: {"model": model, "input": texts})


def lengths(task: Task) -> dict[str, Any]:
    return {"min_new_tokens": task.new_tokens, "max_new_tokens": task.new_tokens}


def pipeline_options(task: Task) -> dict[str, Any]:
    return lengths(task) | {"do_sample": False}


def mlserver_body(task: Task | list[str]) -> dict[str, Any]:
    if not isinstance(task, Task):
        return {"inputs": [{"name": "array_inputs", "shape": [len(task)], "datatype": "BYTES", "data": task}]}
    raw = {"shape": [1], "datatype": "BYTES", "parameters": {"content_type": "raw"}}
    options = [{"name": name, "data": [value], **raw} for name, value in pipeline_options(task).items()]
    return {"inputs": [{"name": "args", "shape": [1], "datatype": "BYTES", "data": [task.prompt]}, *options]}


@asynccontextmanager
async def rpc(
    address: str, path: str, kind: str, fields: Callable[[Task], Any], model: str
) -> AsyncIterator[Sender[Task]]:
    request = message_class(kind)
    async with grpc.aio.insecure_channel(address) as channel:

        async def send(task: Task, timing: Timing) -> int:
            message, metadata = request(**fields(task)).SerializeToString(), [("mm-model-id", model)]
            # On the wire a unary call is a stream of one.
            async for _ in channel.unary_stream(path)(message, metadata=metadata):
                pass
            return task.new_tokens

        yield send


def protocols(url: str, address: str, model: str) -> dict[str, Any]:
    def caikit(task: Task) -> dict[str, Any]:
        return {
            "model_id": model,
            "inputs": task.prompt,
            "parameters": lengths(task) | {"generated_tokens": False},
        }

    def caikit_rpc(method: str, **more: Any) -> Any:
        path, kind = f"/caikit.runtime.Nlp.NlpService/{method}Predict", f"caikit.runtime.Nlp.{method}Request"
        return rpc(address, path, kind, lambda task: {"text": task.prompt} | lengths(task) | more, model)

    def triton(method: str) -> Any:
        def fields(task: Task) -> dict[str, Any]:
            parameters = {
                name: {"int64_param": value} for name, value in (lengths(task) | {"temperature": 0}).items()
            }
            text = {
                "name": "text_input",
                "datatype": "BYTES",
                "shape": [1],
                "contents": {"bytes_contents": [task.prompt.encode()]},
            }
            return {
                "model_name": model,
                "inputs": [text],
                "parameters": parameters | {"stream": {"bool_param": True}},
            }

        return rpc(
            address, f"/inference.GRPCInferenceService/{method}", "inference.ModelInferRequest", fields, model
        )

    def openllm(task: Task) -> dict[str, Any]:
        body = {"prompt": task.prompt, "llm_config": pipeline_options(task)}
        return {"api_name": "generate_v1", "serialized_bytes": orjson.dumps(body)}

    def sagemaker(stream: bool) -> Any:
        return http(
            f"{url}/invocations",
            lambda task: {"inputs": task.prompt, "parameters": pipeline_options(task), "stream": stream},
        )

    return {
        "OpenAI": openai(url, model),
        "OpenAI, streamed": openai(url, model, True),
        "Open Inference REST": http(f"{url}/v2/models/{model}/infer", mlserver_body),
        "Open Inference REST, streamed": http(f"{url}/v2/models/{model}/infer_stream", mlserver_body),
        "Open Inference gRPC": triton("ModelInfer"),
        "Open Inference gRPC, streamed": triton("ModelStreamInfer"),
        "caikit HTTP": http(f"{url}/api/v1/task/text-generation", caikit),
        "caikit HTTP, streamed": http(f"{url}/api/v1/task/server-streaming-text-generation", caikit),
        "caikit gRPC": caikit_rpc("TextGenerationTask"),
        "caikit gRPC, streamed": caikit_rpc("ServerStreamingTextGenerationTask", generated_tokens=False),
        "caikit gRPC, streamed with logprobs": caikit_rpc("ServerStreamingTextGenerationTask"),
        "OpenLLM": rpc(
            address, "/bentoml.grpc.v1.BentoService/Call", "bentoml.grpc.v1.Request", openllm, model
        ),
        "SageMaker": sagemaker(False),
        "SageMaker, streamed with logprobs": sagemaker(True),
    }
