"""The messages of `protos/`, compiled at import into a pool of their own.

Generated modules would use the process's default pool, where a client's copy of the same package clashes.
"""

import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_tools import protoc

from deployments.protocols.call import Json
from deployments.shared.errors import InvalidRequest


def _compile() -> Any:
    sources = Path(__file__).with_name("protos")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "descriptors")
        options = [f"-I{sources}", f"-I{files('grpc_tools') / '_proto'}", "--include_imports", f"-o{output}"]
        if protoc.main(["protoc", *options, *sorted(path.name for path in sources.glob("*.proto"))]):
            raise RuntimeError(f"The files in {sources} do not compile")
        descriptors = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in descriptors.file:
        pool.Add(file)
    for module in (health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    return pool


POOL = _compile()


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


def parse(kind: Any, data: bytes, what: str = "The message") -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"{what} is not a valid {kind.DESCRIPTOR.name}") from None


def plain(value: Any) -> Any:
    """A message's set fields as Python values. Unlike protobuf's JSON, 64-bit integers stay numbers."""
    if isinstance(value, Message):
        if value.DESCRIPTOR.file.package == "google.protobuf":
            try:
                return _whole_numbers(json_format.MessageToDict(value))
            except (json_format.Error, ValueError) as error:
                raise InvalidRequest(f"The message holds a value that JSON cannot: {error}") from None
        return {field.name: plain(content) for field, content in value.ListFields()}
    return value if isinstance(value, str | bytes | int | float) else list(map(plain, value))


def json_schema(descriptor: Any) -> Json:
    """A message's fields, in the inline form that caikit's client reads."""

    def of(field: Any) -> Json:
        if field.message_type:
            own = (
                {"allOf": [json_schema(field.message_type)]}
                if field.message_type.name != "Struct"
                else {"type": "object"}
            )
        else:
            own = {
                "type": {
                    field.TYPE_STRING: "string",
                    field.TYPE_BOOL: "boolean",
                    field.TYPE_DOUBLE: "number",
                }.get(field.type, "integer")
            }
        return {"type": "array", "items": own} if field.is_repeated else own

    return {"type": "object", "properties": {field.name: of(field) for field in descriptor.fields}}


def _whole_numbers(value: Any) -> Any:
    """A Struct has only doubles."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value
