"""Writes docs/settings.md from the pydantic models: `python -m devtools.settings_page`."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from deployments.shared import settings
from devtools.paths import ROOT

PAGE = ROOT / "docs" / "settings.md"
_SECTIONS: dict[str, type[settings.Section]] = {
    "Top level": settings.Settings,
    "`models[]`": settings.ModelSettings,
    "`ingress`": settings.IngressSettings,
    "`tokenizer`": settings.ScalingSettings,
    "`protocols`": settings.ProtocolSettings,
    "`kafka`": settings.KafkaSettings,
    "`kafka.routes[]`": settings.KafkaRoute,
    "`kafka.sasl`": settings.KafkaSasl,
    "`kafka.tls`": settings.KafkaTls,
}


def page() -> str:
    lines = [
        "# Settings",
        "",
        "These are the application's `args` in a Serve config such as `configs/prod.yaml`.",
        "`python -m devtools.settings_page` writes this page from the code.",
    ]
    for title, section in _SECTIONS.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{key}` | {_default(field)} | {_meaning(field)} |"
            for key, field in section.model_fields.items()
        ]
    return "\n".join(lines) + "\n"


def _default(field: FieldInfo) -> str:
    return f"`{json.dumps(field.default)}`" if isinstance(field.default, str | int | float) else ""


def _meaning(field: FieldInfo) -> str:
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f"`{value}`" for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    return (
        " ".join(filter(None, [", ".join(choices) + "." if choices else "", field.description]))
        or "See below."
    )


if __name__ == "__main__":
    PAGE.write_text(page())
