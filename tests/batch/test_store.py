import json

import fsspec
import pytest

from deployments.batch.errors import JobError
from deployments.batch.job import Job
from deployments.batch.records import Options
from deployments.batch.store import Store

IDENTITY = {"input": "a", "options": {}, "model": "m"}


@pytest.fixture(params=["file", "memory"])
def new_store(request, tmp_path):
    files = fsspec.filesystem(request.param)

    def new(overwrite=False, **changes):
        return Store(files, str(tmp_path), "deep/a.txt", IDENTITY | changes, overwrite)

    new.files = files
    return new


def test_a_write_that_fails_part_way_is_resumed_from_the_part_before(new_store, monkeypatch):
    store, pipe_file = new_store(), new_store.files.pipe_file
    store.append(b"1\n2\n", 2, 1)

    def full_disk(path, content):
        pipe_file(path, content[:1])
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(new_store.files, "pipe_file", full_disk)
        store.append(b"3\n", 1, 0)
    resumed = new_store()
    assert (resumed.num_records, resumed.num_failed, new_store.files.exists(store.path)) == (2, 1, False)
    resumed.append(b"3\n", 1, 0)
    resumed.finish()
    assert (new_store.files.cat_file(store.path), new_store().is_done, new_store().num_failed) == (
        b"1\n2\n3\n",
        True,
        1,
    )


def test_other_results_are_never_replaced_unasked(new_store):
    new_store().finish()
    with pytest.raises(JobError, match="another model"):
        new_store(model="n")
    new_store.files.pipe_file(new_store().path, b"somebody's")
    with pytest.raises(JobError, match="not as this job wrote it"):
        new_store()
    assert not new_store(overwrite=True).is_done


def test_state_in_format_1_opens_and_a_later_format_is_refused(tmp_path):
    (folder := tmp_path / ".headrace" / "a.out").mkdir(parents=True)
    (folder / "000000000000-2-1-a6e2b7a040683432.part").write_bytes(b"1\n2\n")
    (folder / "job.json").write_text(json.dumps({"format": 1, **IDENTITY}))
    assert Store(fsspec.filesystem("file"), str(tmp_path), "a", IDENTITY, False).num_records == 2
    (folder / "job.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(JobError, match="in format 2"):
        Store(fsspec.filesystem("file"), str(tmp_path), "a", IDENTITY, False)


def test_two_jobs_cannot_share_an_output(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    first, second = (Job(str(tmp_path / "a.txt"), str(tmp_path), Options(), False) for _ in range(2))
    with first._locked(), pytest.raises(JobError, match="Another job"), second._locked():
        pass
