"""Text as people save it gives the clean file's rows, or a message that names the cause."""

import codecs
import csv
import io
import json

import pytest

from mod_mlir import Error
from mod_mlir._fit.options import Options
from mod_mlir._fit.rows import read_rows

TEXTS = ["One, with a comma", 'Café "au lait"; no sugar', "a | b", '"Quoted" first']
TABLE = [["id", "text", "reply"], *([str(i), text, f"re {i}"] for i, text in enumerate(TEXTS))]


def spell(table, **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows(table)
    return file.getvalue()


CLEAN = {
    "a.txt": "\n".join(TEXTS),
    "a.csv": spell(TABLE),
    "semicolons.csv": spell(TABLE, delimiter=";"),
    "bars.csv": spell(TABLE, delimiter="|"),
    "tabs.csv": spell(TABLE, delimiter="\t"),
    "quoted.tsv": spell(TABLE, delimiter="\t", quoting=csv.QUOTE_ALL),
    "unquoted.tsv": "\n".join(map("\t".join, TABLE)),
    "excel.CSV": "sep=;\n" + spell(TABLE, delimiter=";") + ";;\n",
    "twice.csv": spell(TABLE[:3]) + spell(TABLE[:1] + TABLE[3:]),
    "one.csv": spell([["Text "], *([text] for text in TEXTS)]),
    "a.jsonl": "\n".join(json.dumps(dict(zip(TABLE[0], row, strict=True)), ensure_ascii=False) for row in TABLE[1:]),
    "strings.json": json.dumps(TEXTS, indent=1),
}
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank": lambda text: (text.replace("\n", "\n\n \n") + "\n\n").encode(),
    "utf16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
}


def read(folder, name, data, **options):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_rows(folder / name, Options(data=name, flops=0.5, **options))


@pytest.mark.parametrize("name", CLEAN)
def test_variants(name, tmp_path):
    for how, save in SAVED.items():
        assert read(tmp_path, name, save(CLEAN[name])) == [(text,) for text in TEXTS], how


def test_options(tmp_path):
    pairs = [(row[2], row[1]) for row in TABLE[1:]]
    assert read(tmp_path, "a.csv", CLEAN["a.csv"], column="reply,TEXT") == pairs
    assert read(tmp_path, "a.jsonl", CLEAN["a.jsonl"], column=["reply", "text"]) == pairs
    assert read(tmp_path, "a.txt", spell(TABLE[1:], delimiter="^"), column="3,2", separator="^") == pairs
    assert read(tmp_path, "a.txt", "Café".encode("cp1252"), encoding="cp1252") == [("Café",)]
    assert read(tmp_path, "a.csv", spell([["text", "n"], ["two\nlines", "1"], ["", "2"]])) == [("two\nlines",)]
    assert read(tmp_path, "a.tsv", '"opens\t1\ncloses"\t0', column="1") == [('"opens',), ('closes"',)]


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.txt", "ok\nCafé".encode("cp1252"), {}, "a.txt:2: not utf-8 text; name its encoding"),
        ("a.txt", "text".encode("utf-16-le"), {}, "a.txt has NUL bytes"),
        ("a.txt", " \n\n", {}, "a.txt holds no text"),
        ("a.csv", "a,b\n1,2", {}, "a.csv:1: choose with --column among 'a', 'b'"),
        ("a.csv", "a,b\n1,2", {"column": "c"}, "expected one column 'c', found 0"),
        ("a.csv", "a,a\n1,2", {"column": "a"}, "expected one column 'a', found 2"),
        ("a.csv", "a,b\n1,2", {"column": "3"}, "has the columns 1 to 2"),
        ("a.csv", "text,n\nyes, no,1", {}, "a.csv:2: 3 columns, but line 1 has 2"),
        ("a.csv", "A title\n" + CLEAN["a.csv"], {"column": "text"}, "remove any lines above the header"),
        ("a.csv", 'text,n\n"open,1\nnext,2', {}, "a quotation mark is out of place"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', {}, "a.jsonl:2: not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 3}', {}, "a.jsonl:2: expected text in 'text', got 3"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', {"column": "text"}, "a.jsonl:2: expected one column 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut \\ud83d"}', {}, "a.jsonl:2: .* is half of a character"),
        ("a.json", '["a", "\\ude00"]', {}, "a.json:1: item 2: .* is half of a character"),
        ("a.jsonl", "7", {}, "expected an object"),
    ],
)
def test_refusals(name, data, options, message, tmp_path):
    with pytest.raises(Error, match=message):
        read(tmp_path, name, data, **options)
