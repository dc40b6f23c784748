"""`make bench ARGS="..."`: runs suites one after another, with nothing else on the machine."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import interfaces
from benchmarks.peers import suite
from benchmarks.report import Report

SUITES: dict[str, Callable[[Report, int], None]] = {
    "float32": lambda report, seed: suite.run(report, "float32", seed),
    "embeddings": suite.embeddings,
    "speculation": suite.speculation,
    "libraries": suite.libraries,
    "interfaces": interfaces.run,
    "mlserver": suite.mlserver,
    "bfloat16": lambda report, seed: suite.run(report, "bfloat16", seed),
    "int8": lambda report, seed: suite.run(report, "int8", seed),
    "memory": lambda report, _: interfaces.memory(report),
}

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
parser.add_argument("--seed", type=int, default=0, help="of the prompts and their lengths")
parser.add_argument("--output", type=Path, default=Path("bench.json"))
arguments = parser.parse_args()
if unknown := set(arguments.suites) - SUITES.keys():
    parser.error(f"there is no suite {min(unknown)}")
figures = Report(arguments.output)
for chosen in arguments.suites or SUITES:
    SUITES[chosen](figures, arguments.seed)
