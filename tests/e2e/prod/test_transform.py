"""`headrace transform` on the running server."""

import csv
import gzip
import json
import random
import subprocess
import time

from benchmarks import workload
from deployments.protocols.sagemaker import recordio
from devtools.paths import BIN
from devtools.processes import wait_until
from tests.checkpoints import T5, tokenizer
from tests.e2e.support import PROMPT, QUESTION, headrace


def transform(server, source, target, *options, model="flan-t5-small"):
    return headrace("transform", source, target, "--model", model, "--url", server.url, *options)


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_folder_of_every_format(server, http, tmp_path):
    (source := tmp_path / "in" / "deeper").mkdir(parents=True)
    payloads = [{"source": QUESTION}, {"inputs": "word " * 600}, {"text_inputs": [PROMPT], "max_length": 5}]
    (source / "a.jsonl.gz").write_bytes(
        gzip.compress(("\n".join(map(json.dumps, payloads)) + "\n{\n").encode())
    )
    (source / "b[1].txt").write_text(f"{QUESTION}\n")
    (source / "c.csv").write_text(f"id;text\n1;{QUESTION}\n")
    ids = {"source": {"int32_tensor": {"values": tokenizer(T5).encode(QUESTION)}}}
    (source / "d.rec").write_bytes(
        recordio.frame(recordio.Record(features=ids).SerializeToString()) + b"junk"
    )
    (source / "e.bin").write_bytes(b"?")

    result = transform(server, f"file://{tmp_path}/in", tmp_path / "out")
    assert (result.returncode, result.stdout.startswith("8 records in 4 file(s): 3 failed")) == (1, True), (
        result
    )
    assert "e.bin: its name does not tell its format" in result.stderr
    target = tmp_path / "out" / "deeper"
    first, too_long, third, broken = lines(target / "a.jsonl.gz.out")
    assert [first, third] == [
        http.post("/endpoints/flan-t5-small/invocations", json=payloads[i]).json() for i in (0, 2)
    ]
    assert (too_long["at"], "601 tokens" in too_long["error"], broken["at"]) == ("line 2", True, "line 4")
    assert (
        lines(target / "b[1].txt.out")
        == lines(target / "c.csv.out")
        == [[{"generated_text": "74 degrees F"}]]
    )
    with (target / "d.rec.out").open("rb") as stream:
        answer, failure = map(recordio.Record.FromString, recordio.read_frames(stream))
    assert tokenizer(T5).decode(list(answer.features["target"].int32_tensor.values)) == "74 degrees F"
    assert "magic number" in failure.metadata


def test_joining_and_never_overwriting_silently(server, tmp_path):
    (source := tmp_path / "a.csv").write_text(f"Survey\nid,question\n=1+1,{QUESTION}\n2,a,b\n")
    assert transform(server, source, tmp_path, "--field", "question", "--join").returncode == 1
    header, good, ragged = csv.reader((output := tmp_path / "a.csv.out").read_text().splitlines())
    assert (header, good) == (
        ["id", "question", "SageMakerOutput", "error"],
        ["'=1+1", QUESTION, "74 degrees F", ""],
    )
    assert "has 3 cells, not 2" in ragged[3]
    before = output.read_bytes()
    assert "another set of options" in transform(server, source, tmp_path, "--field", "question").stderr
    source.write_text(f"question\n{QUESTION}\n")
    assert "another input" in transform(server, source, tmp_path, "--field", "question", "--join").stderr
    assert output.read_bytes() == before
    assert transform(server, source, tmp_path, "--field", "question", "--overwrite").returncode == 0
    assert lines(output) == [[{"generated_text": "74 degrees F"}]]


def test_a_job_killed_at_random_points_gives_the_output_of_an_unbroken_one(server, tmp_path):
    tasks = workload.generation(4, 1100, words=(4, 12))
    (source := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"n": i, "q": t.prompt}) + "\n" for i, t in enumerate(tasks))
    )
    options = ["--field", "q", "--join", "--parameters", '{"max_new_tokens": 8, "min_new_tokens": 8}']
    assert transform(server, source, tmp_path / "whole", *options).returncode == 0
    state, rng = tmp_path / "broken" / ".headrace" / "a.jsonl.out", random.Random(0)
    for _ in range(2):
        known = set(state.glob("*.part"))
        command = [
            BIN / "headrace",
            "transform",
            source,
            tmp_path / "broken",
            "--model=flan-t5-small",
            f"--url={server.url}",
        ]
        with subprocess.Popen([*command, *options], stderr=subprocess.DEVNULL) as job:
            wait_until(lambda known=known: set(state.glob("*.part")) - known, "progress")
            time.sleep(rng.random() / 2)
            job.kill()
    torn = max(state.glob("*.part"))
    torn.write_bytes(torn.read_bytes()[:-20])
    result = transform(server, source, tmp_path / "broken", *options)
    assert (result.returncode, ", 0 were done before" in result.stdout) == (0, False), result
    assert (tmp_path / "broken" / "a.jsonl.out").read_bytes() == (
        tmp_path / "whole" / "a.jsonl.out"
    ).read_bytes()
