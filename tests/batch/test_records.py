import io
import json

import pytest

from deployments.batch import records
from deployments.batch.errors import JobError
from deployments.batch.records import Options

TEXTS = ["Grüße, Welt", "one; two", 'say "hi"']
CSV = 'id,text\n1,"Grüße, Welt"\n2,one; two\n3,"say ""hi"""\n'
CLEAN = {
    "a.csv": CSV,
    "a.jsonl": "".join(json.dumps({"inputs": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    "a.txt": "\n".join(TEXTS) + "\n",
}
SAVED = {
    "clean": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": lambda text: text[:-1],
}


def read(name, content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    found = records.read(io.BytesIO(data), name, Options(**options)).records
    return [record.error or json.loads(record.payload)["inputs"] for record in found]


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(name, form):
    assert read(name, SAVED[form](CLEAN[name])) == TEXTS


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('id;Text \n1;Grüße, Welt\n;\n2;"one; two"\n3;"say ""hi"""\n', {}),
        ('text\tid\nGrüße, Welt\t1\none; two\nsay "hi"\t3\t\n', {}),
        ("Report, January\n\n" + CSV, {}),
        ("Text,\n" + CSV, {}),
        ("sep=,\n" + CSV, {}),
        ('id, text\n1, "Grüße, Welt"\n2, one; two\n3, "say ""hi"""\n', {}),
        ('text\nGrüße, Welt\none; two\n"say ""hi"""\n', {}),
        (CSV.partition("\n")[2], {"field": "1"}),
        (CSV.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_tables(content, options):
    assert read("a.csv", content, **options) == TEXTS


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\n", {}, "pass --field"),
        ("text,source\n1,2\n", {}, "both 'text' and 'source'"),
        ("a,b;c\nd,e;f\n", {"field": "0"}, "pass --delimiter"),
        (CSV.encode("utf-16"), {}, "--encoding utf-16"),
    ],
)
def test_what_is_ambiguous_is_named(content, options, message):
    with pytest.raises(JobError, match=message):
        read("a.csv", content, **options)


def test_an_empty_file_has_no_records_and_a_line_no_spaces_at_its_end():
    assert [read(name, "\n") for name in CLEAN] == [[], [], []]
    assert read("a.txt", " a \t\n") == [" a"]


def test_a_bad_record_leaves_its_neighbours_alone(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 10)
    first, undecodable, long, last = read("a.txt", b"a\n\xfc\n" + b"x" * 50 + b"\nb\n")
    assert (first, last, "encoding" in undecodable, "longer than 10" in long) == ("a", "b", True, True)
    assert read("a.csv", 'id,text\n1,"a\nb"\n2,"c"d\n3,e\n')[::2] == ["a\nb", "e"]
