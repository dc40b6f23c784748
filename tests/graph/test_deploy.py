"""The files that we ship for operators, as far as they can be checked without Docker or Kubernetes."""

import pytest
import ray
import yaml
from ray.serve.config import HTTPOptions
from ray.serve.schema import ServeDeploySchema

from deployments.shared.errors import ConfigError
from deployments.shared.settings import parse_settings
from devtools import settings_page
from devtools.paths import ROOT
from graph.configs import settings_of, shipped_config
from graph.exposure import check_exposure
from graph.sizing import place


def test_the_kuberay_manifest():
    spec = yaml.safe_load((ROOT / "deploy" / "rayservice.yaml").read_text())["spec"]
    config, cluster = yaml.safe_load(spec["serveConfigV2"]), spec["rayClusterConfig"]
    ServeDeploySchema.model_validate(config)
    assert all(config[key] == shipped_config()[key] for key in ("controller_options", "grpc_options"))
    assert cluster["rayVersion"].rpartition(".")[0] == ray.__version__.rpartition(".")[0]
    (worker,) = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    node = {"CPU": 4, "GPU": int(worker["resources"]["limits"]["nvidia.com/gpu"])}
    (placement,) = place(parse_settings(settings_of(config)).models, [node])
    assert (placement.resources.device, placement.will_wait) == ("cuda", False)


@pytest.mark.parametrize(
    ("http", "settings", "message"),
    [
        ({"host": "0.0.0.0"}, {}, "no API key"),
        ({"ssl_certfile": "a", "ssl_keyfile": "b"}, {}, "ssl_keyfile has no effect"),
        ({}, {"longest_request_s": 121}, "HARD_STOP_AFTER_S must be at least"),
    ],
)
def test_what_would_be_unsafe_or_without_effect_is_refused(monkeypatch, http, settings, message):
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    monkeypatch.delenv("HEADRACE_API_KEY", raising=False)
    base = {"models": [{"model": "m"}], "longest_request_s": 60}
    with pytest.raises(ConfigError, match=message):
        check_exposure(HTTPOptions(**http), parse_settings(base | settings))
    check_exposure(
        HTTPOptions(host="0.0.0.0"), parse_settings(base | {"ingress": {"allow_public_without_key": True}})
    )


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.page(), "run: python -m devtools.settings_page"
