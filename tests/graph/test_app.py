import json
import subprocess
import sys

import pytest

from deployments.shared.errors import ConfigError
from deployments.shared.settings import parse_settings
from graph.app import compose
from tests.checkpoints import GPT2


def model(**changes):
    return {"models": [{"model": GPT2} | changes]}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "models: Field required"),
        (model(devise="cpu"), "models.0.devise: unknown key"),
        (model(dtype="float8"), "models.0.dtype"),
        (model(defaults={"max_new_token": 5}), "did you mean 'max_new_tokens'"),
        (model(autoscaling={"min_replica": 1}), "unknown key 'min_replica'"),
        (model(autoscaling={"min_replicas": "two"}), "min_replicas"),
        (model(aliases=["distilgpt2"]), "more than one model is named 'distilgpt2'"),
        (model(model="/no/such/folder"), "cannot be served from '/no/such/folder'"),
        (model(task="text2text-generation"), "its task is text-generation"),
        (model(context_length=2000), "only 1024 positions"),
        (model() | {"kafka": None}, "write `kafka: {}`"),
        (model() | {"kafka": {"routes": [{"output_topic": "mlserver-input"}]}}, "input topic of its own"),
        (model() | {"kafka": {"routes": [{"model": "other"}]}}, "no known model: other"),
        (model() | {"kafka": {"start_from": "2027-01-01T00:00"}}, "timezone"),
    ],
)
def test_bad_settings_give_one_line_with_the_cause(args, message):
    with pytest.raises(ConfigError) as raised:
        compose(parse_settings(args), [{"CPU": 2}], None)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_remote_code_is_off_by_default(tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ConfigError, match="trust_remote_code"):
        compose(parse_settings(model(model=str(tmp_path))), [{"CPU": 2}], None)
    assert not (tmp_path / "ran").exists()


def test_the_other_deployments_start_without_torch():
    modules = ", ".join(
        f"deployments.{name}.deployment" for name in ("ingress", "kafka", "model", "tokenizer")
    )
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
