"""The product's settings: the `args` of the application in a Serve config."""

import os
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from deployments.shared.errors import ConfigError, describe

KEY_VARIABLE = "HEADRACE_API_KEY"
# A name is one segment of a URL path, and the value of a header.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]
Topic = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]+$", max_length=249)]
Autoscaling = Annotated[dict[str, Any], Field(description="Keys of Ray Serve's `autoscaling_config`.")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _no_bare_section(cls, given: Any) -> Any:
        """YAML reads a key with nothing under it as null, which would turn the section off unnoticed."""
        for key in ("kafka", "sasl", "tls"):
            if isinstance(given, dict) and given.get(key, {}) is None:
                raise ValueError(f"write `{key}: {{}}` for the defaults, or leave the key out")
        return given


class EngineSettings(Section):
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    """`auto` keeps the checkpoint's precision, raised to float32 where the device lacks it."""
    cache_gib: PositiveFloat | None = None
    """The KV cache's memory. Unset: 2 on a CPU; on a GPU, 80% of the replica's share less the weights."""
    max_batch_size: PositiveInt | None = None
    """Sequences that run at once. Unset: 128 on a CPU, 256 on a GPU."""
    max_batch_tokens: PositiveInt | None = None
    """Tokens that one step computes. Unset: 512 on a CPU, 4,096 on a GPU."""
    speculative_tokens: Annotated[int, Field(ge=0, le=16)] | None = None
    """The most tokens that a greedy sequence guesses ahead; 0 for none. Unset: 8 on a CPU, 0 on a GPU."""

    max_requests: PositiveInt = 256
    """Requests that a replica holds, running or waiting, for each priority. More are refused."""
    max_queued_tokens: PositiveInt = 2**19
    """The input tokens of those requests together."""
    stuck_after_s: PositiveFloat = 300
    """A replica that spends longer than this in one step is replaced."""


class ModelSettings(EngineSettings):
    model: Annotated[str, Field(min_length=1)]
    """A hub id or a folder."""
    name: Name
    """What callers ask for. Unset: the last part of `model`."""
    aliases: tuple[Name, ...] = ()
    """More names for the model."""
    version: Annotated[Name, Field(coerce_numbers_to_str=True)] | None = None
    """The version in Open Inference paths and replies. Unset: replies carry none, and paths may say 1."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    task: str | None = None
    """One of those in [tasks](tasks.md). Unset: read from the checkpoint."""
    handler: Annotated[str, Field(pattern=r"^[\w.]+:\w+$")] | None = None
    """`module:Class`, with hooks before each request and after each result."""
    vocabularies: str | None = None
    """A folder with SageMaker Seq2Seq's `vocab.src.json` and `vocab.trg.json`, for RecordIO."""
    trust_remote_code: bool = False
    """Run Python code that comes with the checkpoint."""
    context_length: Annotated[int, Field(ge=8)] | None = None
    """The limit in tokens. Unset: the checkpoint's, or 2,048 if it states none."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if the cluster has one. `cuda` waits for one."""
    num_gpus: Annotated[float, Field(gt=0, le=1)] | None = None
    """A replica's share of one GPU. Unset: the largest at which all models fit."""
    threads: PositiveInt | None = None
    """A CPU replica's threads. Unset: a node's cores, at most 16."""
    autoscaling: Autoscaling = {}
    defaults: dict[str, Any] = {}
    """Options for requests that do not give them."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_checkpoint(cls, given: Any) -> Any:
        if isinstance(given, dict) and "name" not in given:
            return {"name": str(given.get("model") or "unnamed").rstrip("/").rpartition("/")[2], **given}
        return given


class ScalingSettings(Section):
    autoscaling: Autoscaling = {}


class IngressSettings(ScalingSettings):
    max_body_bytes: PositiveInt = 16 * 2**20
    """The largest request body or gRPC message, after decompression too."""
    allow_public_without_key: bool = False
    """Listen on an address other than loopback although `HEADRACE_API_KEY` is not set."""


class ProtocolSettings(Section):
    stream_infer: Literal["triton", "mlserver"] = "triton"
    """The form of gRPC's `ModelStreamInfer`, in which the two differ."""
    sagemaker_replies: Literal["djl", "jumpstart", "lmi"] = "djl"
    """The container whose reply shapes `/invocations` keeps."""
    openllm_model: Name | None = None
    """The model that OpenLLM's client gets. Unset: the first that generates."""
    openllm_family: Literal["opt", "flan_t5", "stablelm", "starcoder", "dolly_v2", "falcon"] | None = None
    """The family reported to OpenLLM's client. Unset: `flan_t5` for such a checkpoint, else `opt`."""


class KafkaRoute(Section):
    input_topic: Topic = "mlserver-input"
    """Where requests are read."""
    output_topic: Topic = "mlserver-output"
    """Where replies are written."""
    error_topic: Topic = "mlserver-errors"
    """Where failures are written."""
    model: Name | None = None
    """The model for all of the topic's records. Unset: each names one in its `mlserver-model` header."""


class KafkaSasl(Section):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
    """The login is read from `KAFKA_SASL_USERNAME` and `KAFKA_SASL_PASSWORD`."""


class KafkaTls(Section):
    ca_file: str | None = None
    """The certificates to trust, in PEM. Unset: the system's."""
    cert_file: str | None = None
    """Our certificate, for a broker that asks for one."""
    key_file: str | None = None
    """Its key. A passphrase is read from `KAFKA_TLS_KEY_PASSWORD`."""


class KafkaSettings(ScalingSettings):
    bootstrap_servers: str = Field(
        default_factory=lambda: os.getenv("KAFKA_BOOTSTRAP_SERVERS", "localhost:9092")
    )
    """`host:port`, with commas between. Unset: `KAFKA_BOOTSTRAP_SERVERS`, else `localhost:9092`."""
    routes: Annotated[list[KafkaRoute], Field(min_length=1)] = [KafkaRoute()]
    """The topics to serve. Unset: MLServer's."""
    group: Annotated[str, Field(min_length=1)] = "headrace"
    """The consumer group."""
    start_from: Literal["earliest", "latest"] | AwareDatetime = "earliest"
    """Where a partition with no committed offset starts. A time needs its zone."""
    delivery: Literal["at_least_once", "exactly_once"] = "at_least_once"
    """`exactly_once` writes replies and offsets in transactions."""
    compression: Literal["gzip", "snappy", "lz4", "zstd"] | None = None
    """For what we write. All four are always read."""
    sasl: KafkaSasl | None = None
    tls: KafkaTls | None = None
    """`{}` turns TLS on, with the system's certificates."""
    max_in_flight: PositiveInt = 128
    """Records that one replica has at the models at once."""
    max_buffered_bytes: PositiveInt = 64 * 2**20
    """Records and replies that one replica holds before it pauses its partitions."""
    retry_for_s: PositiveFloat = 600
    """How long a model may be unavailable before its records become error records."""
    session_timeout_s: Annotated[float, Field(ge=6)] = 10
    """How long a dead replica keeps its partitions."""
    api_version: tuple[int, ...] | None = None
    """The broker's version, such as `[2, 3]`, for one that cannot be asked."""

    @model_validator(mode="after")
    def _distinct_topics(self) -> Self:
        inputs = [route.input_topic for route in self.routes]
        outputs = {topic for route in self.routes for topic in (route.output_topic, route.error_topic)}
        if len(set(inputs)) < len(inputs) or not outputs.isdisjoint(inputs):
            raise ValueError("each route needs an input topic of its own, which takes no replies or errors")
        return self


class Settings(Section):
    models: Annotated[list[ModelSettings], Field(min_length=1)]
    """The first is the default, where a protocol names no model."""
    ingress: IngressSettings = IngressSettings()
    tokenizer: ScalingSettings = ScalingSettings()
    protocols: ProtocolSettings = ProtocolSettings()
    longest_request_s: PositiveFloat = 3600
    """A request's deadline, and how long a replica that is stopping may drain."""
    model_start_timeout_s: PositiveFloat = 600
    """How long a request waits for a model that has no replica."""
    kafka: KafkaSettings | None = None
    """Leave it out to run without Kafka; `{}` takes every default."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = Counter(name for model in self.models for name in (model.name, *model.aliases))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"more than one model is named '{repeated[0]}'")
        if (named := self.protocols.openllm_model) and named not in names:
            raise ValueError(f"protocols.openllm_model names no known model: {named}")
        for route in self.kafka.routes if self.kafka else ():
            if route.model and route.model not in names:
                raise ValueError(
                    f"the Kafka route of '{route.input_topic}' names no known model: {route.model}"
                )
        return self


def parse_settings(args: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(args)
    except ValidationError as error:
        raise ConfigError(f"Bad settings: {describe(error)}") from None
