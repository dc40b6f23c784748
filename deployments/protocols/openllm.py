"""What OpenLLM's client asks of BentoML's service. One address serves one model."""

from typing import Any, NamedTuple

from deployments.protocols import pipelines, protobuf
from deployments.protocols.call import Call, Json
from deployments.shared import options
from deployments.shared.cards import Head
from deployments.shared.catalog import Catalog
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Generated
from deployments.shared.serialization import as_object, as_text, dumps, loads
from deployments.shared.settings import ProtocolSettings


class _Family(NamedTuple):
    defaults: Json
    returns_prompt: bool = False
    returns_objects: bool = False


_FAMILIES = {
    "flan_t5": _Family({"max_new_tokens": 2048, "temperature": 0.9, "top_p": 0.4}),
    "opt": _Family({"max_new_tokens": 1024, "temperature": 0.75, "top_k": 15}, True),
    "stablelm": _Family({"max_new_tokens": 128, "temperature": 0.9, "top_k": 0, "top_p": 0.9}),
    "starcoder": _Family(
        {
            "max_new_tokens": 256,
            "min_new_tokens": 32,
            "temperature": 0.2,
            "top_p": 0.95,
            "repetition_penalty": 1.2,
        },
        True,
    ),
    "dolly_v2": _Family({"max_new_tokens": 256, "temperature": 0.9, "top_k": 0, "top_p": 0.92}, False, True),
    "falcon": _Family({"max_new_tokens": 200, "top_k": 10}, True, True),
}
# The client applies these itself, to the prompt and to the reply.
_CLIENT_SIDE = ("format_outputs", "use_default_prompt_template")
_JSON = {
    "descriptor_id": "bentoml.io.JSON",
    "attributes": {"args": {"has_pydantic_model": False, "has_json_encoder": False}},
}


class Service:
    def __init__(self, catalog: Catalog, settings: ProtocolSettings, timeout_s: float) -> None:
        named = settings.openllm_model
        self.card = catalog.find(named) if named else catalog.first_with(Head.CAUSAL, Head.SEQ2SEQ)
        self._name = settings.openllm_family or (
            "flan_t5" if "flan-t5" in self.card.checkpoint.path.lower() else "opt"
        )
        self.family, self._timeout_s = _FAMILIES[self._name], timeout_s

    def description(self) -> Json:
        return {
            "name": f"llm-{self._name.replace('_', '-')}-service",
            "apis": [
                {"name": "generate_v1", "input": _JSON, "output": _JSON},
                {"name": "metadata_v1", "input": {"descriptor_id": "bentoml.io.Text"}, "output": _JSON},
            ],
        }

    def metadata(self) -> Json:
        defaults = options.merge(self.card.defaults, self.family.defaults)
        return {
            "model_name": self._name,
            "framework": "pt",
            "timeout": self._timeout_s,
            "model_id": self.card.checkpoint.path,
            "configuration": dumps({"generation_config": defaults}).decode(),
        }


class GenerateCall(Call[Json]):
    def __init__(self, message: Any, service: Service) -> None:
        content = message.WhichOneof("content")
        if content not in ("json", "serialized_bytes"):
            raise InvalidRequest("generate_v1 takes `json`, or JSON text in `serialized_bytes`")
        body = as_object(
            protobuf.plain(message.json) if content == "json" else loads(message.serialized_bytes),
            "The input",
        )
        given = dict(as_object(body.get("llm_config") or {}, "'llm_config'"))
        given |= as_object(given.pop("generation_config", None) or {}, "'generation_config'")
        given = {name: value for name, value in given.items() if name not in _CLIENT_SIDE}
        self._family = family = service.family
        # The client fills in every default of its own, such as 2,048 new tokens, whatever the model.
        defaults = {"do_sample": True, "clamp_length": True, **family.defaults}
        prompt = as_text(body.get("prompt"), "'prompt'")
        self._pipeline = pipelines.generation_call(
            service.card, prompt, given, family.returns_prompt, defaults
        )
        self.request = self._pipeline.request

    def reply(self, result: Generated) -> Json:
        (texts,) = self._pipeline.texts(result)
        used = result.generation.options.model_dump(include={"temperature", "top_k", "top_p", "num_beams"})
        return {
            "responses": [{"generated_text": text} for text in texts]
            if self._family.returns_objects
            else texts,
            "configuration": {
                "generation_config": used | {"max_new_tokens": result.generation.prompts[0].max_new_tokens}
            },
        }
