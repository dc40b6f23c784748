import json

import pytest

from deployments.shared.errors import ConfigError
from deployments.shared.settings import parse_settings
from graph.configs import settings_of
from graph.launch import addresses
from graph.mlserver import read_repository

RUNTIME = {"implementation": "mlserver_huggingface.HuggingFaceRuntime"}


def repository(folder, server, **models):
    (folder / "settings.json").write_text("\ufeff" + json.dumps(server, indent=1).replace("\n", "\r\n"))
    for name, model in models.items():
        (folder / name / "weights").mkdir(parents=True)
        (folder / name / "model-settings.json").write_text(json.dumps(RUNTIME | model))
    return read_repository(folder)


def test_ports_kafka_and_names_carry_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLSERVER_GRPC_PORT", "7001")
    extra = {
        "task": "translation",
        "task_suffix": "_en_to_de",
        "device": -1,
        "model_kwargs": {"torch_dtype": "bfloat16"},
    }
    config, metrics_port = repository(
        tmp_path,
        {"http_port": 7000, "debug": True, "kafka_enabled": True, "kafka_topic_input": "in"},
        a={"max_batch_size": 8, "parameters": {"uri": "./weights", "version": "v2", "extra": extra}},
        b={"name": "other", "parameters": {"extra": {"pretrained_model": "org/model"}}},
    )
    settings = parse_settings(settings_of(config))
    first, second = settings.models
    assert (addresses(config), metrics_port) == (("127.0.0.1", 7000, 7001), 8082)
    assert (first.name, first.model, first.version) == ("a", str(tmp_path / "a" / "weights"), "v2")
    assert (first.task, first.device, first.dtype) == ("translation_en_to_de", "cpu", "bfloat16")
    assert (second.name, second.model, second.dtype) == ("other", "org/model", "float32")
    assert (settings.kafka.routes[0].input_topic, settings.protocols.stream_infer) == ("in", "mlserver")
    assert "max_batch_size" in caplog.text


@pytest.mark.parametrize(
    ("server", "model", "message"),
    [
        ({"root_path": "/ml"}, {}, "cannot honour root_path"),
        ({}, {"implementation": "mlserver_sklearn.SKLearnModel"}, "SKLearnModel"),
        (
            {},
            {"parameters": {"uri": "a", "extra": {"pretrained_tokenizer": "b"}}},
            "cannot honour pretrained_tokenizer",
        ),
        ({}, {"parameters": {"uri": "a", "extra": {"model_kwargs": {"load_in_8bit": True}}}}, "load_in_8bit"),
        ({}, {}, "names no model"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, server, model, message):
    with pytest.raises(ConfigError, match=message):
        repository(tmp_path, server, a=model)
