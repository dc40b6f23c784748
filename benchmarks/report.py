"""Collects figures, and prints each as it comes."""

import json
from pathlib import Path
from typing import Any

from benchmarks.load import Measurement


class Report:
    def __init__(self, path: Path) -> None:
        """Figures of suites that are not run again stay in the file."""
        self._path = path
        self.figures: dict[str, dict[str, Any]] = json.loads(path.read_text()) if path.exists() else {}

    def add(self, work: str, contender: str, value: Any) -> None:
        self.figures.setdefault(work, {})[contender] = value
        self._path.write_text(json.dumps(self.figures, indent=1) + "\n")
        print(f"{work:48} {contender:36} {value}", flush=True)

    def rate(self, work: str, contender: str, measured: Measurement | float) -> float:
        """Tokens or texts a second and, for a stream, its latencies."""
        rate = measured.rate if isinstance(measured, Measurement) else measured
        self.add(work, contender, round(rate, 1))
        if isinstance(measured, Measurement) and measured.timings[0].chunks:
            for name, values in (
                ("first token", measured.first_token_ms()),
                ("between tokens", measured.between_tokens_ms()),
            ):
                self.add(f"{work}: {name}, ms, p50 and p95", contender, [round(value, 1) for value in values])
        return rate
