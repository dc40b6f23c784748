"""The figures of `make bench` as ratios: prints docs/performance.md's table, and draws its plot."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from devtools.paths import ROOT

_PEERS = ("vLLM", "CTranslate2", "ONNX Runtime", "MLServer")
# Each work's floor and target, as multiples of the fastest peer.
_GOALS = {
    **{
        f"{name}, {dtype}, 32 clients": (floor, 2)
        for name, floor in (("distilgpt2", 1.2), ("smollm2", 1.1))
        for dtype in ("float32", "bfloat16")
    },
    **{
        f"{name}, {dtype}, one client": (1.2, 2)
        for name in ("distilgpt2", "smollm2")
        for dtype in ("float32", "bfloat16")
    },
    "flan-t5-small, float32, 32 clients": (2, 3),
    "flan-t5-small, float32, 4 beams": (1, 2),
    **{f"{name}, int8, 32 clients": (1.5, 2) for name in ("distilgpt2", "smollm2", "flan-t5-small")},
    **{f"smollm2, {dtype}, shared prompt": (1.1, 2) for dtype in ("float32", "bfloat16")},
    "minilm, float32, 32 texts a request": (1.1, 2),
    "distilgpt2, float32, Open Inference REST": (20, 40),
    "distilgpt2, float32, Kafka, at_least_once": (20, 40),
}


class Row(NamedTuple):
    work: str
    peer: str
    theirs: float
    ours: float
    engine: float | None
    limit: float | None


def rows(figures: dict[str, dict[str, Any]]) -> list[Row]:
    found = []
    for work in _GOALS:
        rates = figures.get(work, {})
        if "Headrace" in rates and (peer := max(rates.keys() & _PEERS, key=rates.__getitem__, default=None)):
            found.append(
                Row(
                    work,
                    peer,
                    rates[peer],
                    rates["Headrace"],
                    *map(rates.get, ("Headrace's engine", "The limit")),
                )
            )
    return found


def table(found: list[Row]) -> str:
    lines = [
        "| Work | Fastest peer | Its rate | Ours | Ratio | Engine alone | Floor | Target | Of the limit |",
        "|---" * 9 + "|",
    ]
    for work, peer, theirs, ours, engine, limit in found:
        alone, (floor, target) = f"{engine / theirs:.2f}" if engine else "", _GOALS[work]
        rates = f"{theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f}"
        share = f"{ours / limit:.0%}" if limit else ""
        lines.append(f"| {work} | {peer} | {rates} | {alone} | {floor} | {target} | {share} |")
    return "\n".join(lines)


def draw(found: list[Row], path: Path) -> None:
    shown = [row for row in reversed(found) if row.peer != "MLServer"]
    figure = Figure((8, 5.5), layout="constrained")
    axes = figure.add_subplot(xlabel="times the fastest peer, through the server", xmargin=0.1)
    axes.bar_label(
        axes.barh([f"{row.work} ({row.peer})" for row in shown], [row.ours / row.theirs for row in shown]),
        fmt="%.2f",
        padding=2,
    )
    for ratio in (1, 2):
        axes.axvline(ratio, color="grey", linestyle=":")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    measured = rows(json.loads(Path(sys.argv[1] if len(sys.argv) > 1 else "bench.json").read_text()))
    print(table(measured))
    draw(measured, ROOT / "docs" / "performance.png")
