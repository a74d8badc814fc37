"""The same examples give the same tokens from every kind of file, from a folder and from the Hub."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import socket
import zipfile

import pytest

import shardwise as sw
from shardwise.cli.finetune import parallel
from shardwise.cli.finetune.data import encode_data
from shardwise.cli.finetune.data_source import DataOptions, DataSource
from shardwise.cli.finetune.readers import files, json_file, library
from shardwise.errors import InvalidArgument
from support.finetune_data import assistant, encoded, encoder_for, sequences_of, user
from support.hub import running_hub

# What a reader that guesses types would change.
REPLIES = ["NA", "None", "007", "1.10", "TRUE", "2024-01-02", "null", " a, b; c ", 'say "x"\n\nthen', "é\u2028\\n"]
ROWS = [{"prompt": f"{number:02}", "completion": reply} for number, reply in enumerate(REPLIES)]
ENCODER = encoder_for()


@pytest.fixture
def read(tmp_path):
    def read(place, content=None, **options):
        if content is not None:
            (place := tmp_path / place).write_bytes(content.encode() if isinstance(content, str) else content)
        return sequences_of(encoded(place, tmp_path / ".tokens", ENCODER, **options), ENCODER)

    return read


@pytest.fixture
def clean(read):
    return read("clean.jsonl", lines(ROWS))


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    """With a cache that must stay empty, and no way to any host but this one."""
    datasets, cache, hosts = library.datasets(), tmp_path_factory.mktemp("cache"), set()
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)

    def resolve(host, *arguments, real=socket.getaddrinfo, **options):
        hosts.add(host)
        assert host == "127.0.0.1"
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    yield datasets
    assert hosts <= {"127.0.0.1"}
    assert not [each for each in cache.rglob("*") if each.is_file() and each.suffix != ".lock"]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=ROWS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


FILES = {
    "lines.txt": lines(ROWS),
    "utf16.jsonl": lines(ROWS).encode("utf-16"),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": ROWS}),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "array.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "table.csv.bz2": bz2.compress(table().encode()),
    "one.zip": zipped({"table.csv": table(), "__MACOSX/._table.csv": ""}),
    "table.tsv": table(delimiter="\t"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "excel.csv": f"\ufeffsep=;\n;\n{table(delimiter=';').replace('prompt', 'PROMPT')};\n\n".replace("\n", "\r\n"),
    "unicode.txt": table(delimiter="\t", lineterminator="\r\n").replace("prompt", "Prompt ").encode("utf-16"),
    "joined.csv": table(ROWS[:3]).encode("utf-8-sig") + table(ROWS[3:]).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_text_format_gives_the_same(read, clean, name, caplog):
    assert read(name, FILES[name]) == clean
    assert "«007</s>»" in clean[2]
    assert not caplog.text


def test_an_array_is_the_same_wherever_its_pieces_end(read, clean, monkeypatch):
    monkeypatch.setattr(files, "_HEAD", 20)
    rows = [row | {"train": True, "id": -1.5e-7} for row in ROWS]
    for size in (1, 2, 3, 7):
        monkeypatch.setattr(json_file, "_PIECE", size)
        assert read("array.json", json.dumps(rows, indent=size)) == clean


def test_a_pipe(read, clean):
    source, sink = os.pipe()
    os.write(sink, lines(ROWS).encode())
    os.close(sink)
    assert read(f"/dev/fd/{source}") == clean
    os.close(source)


def test_chats_and_switches_in_cells(read, caplog):
    chat = [user("q"), assistant("a")]
    cells = zip([json.dumps(chat), repr(chat)] * 2, ["TRUE", "", "FALSE", "no"], strict=True)
    rows = [{"Messages": messages, "Train": train, "images": "[]"} for messages, train in cells]
    assert read("chats.csv", table(rows)) == ["<s>[user]q</s>[assistant]«a</s>»"] * 2
    assert "The first is row 4 of" in caplog.text


def test_chats_in_a_csv_from_datasets(read, datasets, tmp_path):
    chats = [[user("q"), assistant("a")], [user("it's } {"), assistant('"x\\" \'}\n {'), user("r"), assistant("b")]]
    rows = [{"messages": each} for each in chats]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "chats.csv")
    assert read(tmp_path / "chats.csv") == read("chats.jsonl", lines(rows))


def test_plain_text_by_line_paragraph_or_document(read):
    text = "\ufeffText, first\r\nb\r\n\r\n[c]\r\n"
    for unit, texts in [("line", "Text, first|b|[c]"), ("paragraph", "Text, first\nb|[c]")]:
        assert read("a.txt", text, sample_by=unit) == [f"<s>«{each}</s>»" for each in texts.split("|")]
    assert read("a.txt", text, sample_by="document") == ["<s>«Text, first\nb\n\n[c]</s>»"]


BAD_FILES = {
    "long.csv": ('prompt,completion\n"a\nb",c\nd, e,f\n', r"Row 3 \(line 4\) of .* 3 cells, but the header has 2"),
    "short.csv": ("prompt,completion,system\na,b\n", "Row 2 of .* 2 cells, but the header has 3"),
    "open.csv": ('prompt,completion\na,b\nc,"d\ne,f\n', "Row 3 of .* unclosed quote"),
    "title.csv": ("My data\n\nprompt,completion\na,b\n", "header .* on line 3"),
    "headless.csv": ("Hi,Hello\n", 'first row .* must name its columns.*"Hi", "Hello"'),
    "twice.csv": ("prompt,completion,prompt\na,b,c\n", '"prompt" twice'),
    "switch.csv": ("Text,Train\na,FALSCH\n", "Row 2 of .*train of the line"),
    "windows.csv": ("prompt,completion\na,b\nc,é\n".encode("cp1252"), "Row 3 of .*Windows-1252"),
    "empty.csv": ("", "nothing to train on"),
    "book.xlsx": (zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), 'Save it as "CSV UTF-8"'),
    "two.zip": (zipped({"a.csv": table(), "b.csv": table()}), "archive of 2 files"),
    "cut.jsonl.gz": (gzip.compress(lines(ROWS).encode())[:-9], "cannot be read"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "Line 2 of .*ends inside the array"),
    "comma.json": ('[{"text": "a"},\n{"text": "b"\n"id": 1}]', "Line 3 of .* not JSON"),
    "more.json": ('{"train": [{"text": "a"}], "test": []}', "follows the array"),
    "item.json": ('[{"text": "a"},\n\n{"text": "b", "text": "c"}]', r"Item 2 \(line 3\) of .* twice"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_names_the_cause(read, name):
    with pytest.raises(InvalidArgument, match=BAD_FILES[name][1]):
        read(name, BAD_FILES[name][0])


@pytest.mark.parametrize("place", ["data/train.jsonl", "train", "./owner/name", ""])
def test_a_mistyped_path_is_not_sought_on_the_hub(place):
    with pytest.raises(InvalidArgument, match="no file or folder"):
        DataSource(place)


def test_parquet_arrow_and_saved_folders(read, clean, datasets, tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    rows.to_parquet(tmp_path / "rows[1].parquet")
    rows.to_pandas().to_feather(tmp_path / "pandas.arrow")
    assert read(tmp_path / "pandas.arrow") == clean
    rows.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.DatasetDict(train=rows.select([0]), test=rows).save_to_disk(tmp_path / "splits")
    assert read(tmp_path / "rows[1].parquet") == read(tmp_path / "saved") == clean
    assert read(tmp_path / "splits", split="test") == read(next(tmp_path.glob("splits/test/*.arrow"))) == clean
    assert read(tmp_path / "splits") == clean[:1]


def test_tool_calls_from_parquet(read, datasets, tmp_path, caplog):
    def rows(*arguments):
        calls = [{"name": "f", "arguments": each} for each in arguments]
        return [{"messages": [user("1"), assistant("2", tool_calls=[each])]} for each in calls]

    mixed, merged = rows({"b": 1, "a": 0.3}, {"a": 2, "b": None}), rows({"a": 1}, {"b": "x"})
    as_json = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(mixed, as_json).to_parquet(tmp_path / "json.parquet")
    assert read(tmp_path / "json.parquet") == read("mixed.jsonl", lines(mixed))
    assert not caplog.text
    datasets.Dataset.from_list(merged).to_parquet(tmp_path / "struct.parquet")
    assert read(tmp_path / "struct.parquet") == read("merged.jsonl", lines(merged))
    assert "one set of fields" in caplog.text


def test_a_folder_with_splits(read, clean, datasets, tmp_path, caplog):
    (folder := tmp_path / "folder [1]").mkdir()
    late = [row | {"system": "s"} for row in ROWS[5:]]
    contents = {"train-1.csv": table(ROWS[:5]), "train-2.jsonl": lines(late), "test.json": json.dumps(ROWS[:2])}
    for name, content in (contents | {"more.csv": table(), "train.txt": "Notes", "README.md": "Mine"}).items():
        (folder / name).write_text(content)
    assert read(folder) == clean[:5] + read("late.jsonl", lines(late))
    assert "in no split: more.csv, train.txt." in caplog.text
    assert "in another split: test.json." in caplog.text
    assert encode_data(DataSource(str(folder)).for_evaluation(None, None), ENCODER, tmp_path / "tokens").lines == 2
    with pytest.raises(InvalidArgument, match=r"no split 'dev'.*train, test"):
        read(folder, split="dev")
    (folder / "train-1.jsonl.gz").write_bytes(FILES["lines.jsonl.gz"])
    with pytest.raises(InvalidArgument, match="seem to hold the same data"):
        read(folder)


CARD = """---
configs:
- {config_name: a, data_files: [{split: train, path: a/rows.parquet}]}
- {config_name: b, data_files: [{split: more, path: b/*.parquet}]}
---
"""


def test_a_data_set_on_the_hub(read, clean, datasets, tmp_path, monkeypatch):
    for name, rows in {"a/rows": ROWS[:1], "b/1": ROWS[:4], "b/2": ROWS[4:]}.items():
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"tables/{name}.parquet")
    (tmp_path / "tables/README.md").write_text(CARD)
    assert read(tmp_path / "tables", dataset_config="a") == clean[:1]
    (tmp_path / "lines").mkdir()
    (tmp_path / "lines/train.jsonl.gz").write_bytes(FILES["lines.jsonl.gz"])
    with running_hub(monkeypatch, tmp_path / "hub") as hub:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            datasets.config, "HUB_DATASETS_URL", hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
        )
        hub.repos = {"me/tables": tmp_path / "tables", "me/lines": tmp_path / "lines"}
        assert read("me/tables", dataset_config="b", split="more") == clean
        with pytest.raises(InvalidArgument, match=r"\['a', 'b'\]"):
            read("me/tables")
        with pytest.raises(InvalidArgument, match="me/none is not a file"):
            read("me/none")
        hub.tokens.clear()
        tokens = encode_data(DataSource("me/lines", {"token": "secret"}), ENCODER, tmp_path / "tokens")
        assert sequences_of(tokens, ENCODER) == clean
        assert hub.tokens == {"Bearer secret"}
        assert not [each for each in (tmp_path / "hub").rglob("*") if each.suffix in (".gz", ".parquet")]

        datasets.load_dataset("me/tables", "a", cache_dir=str(tmp_path / "cached"))
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        source = DataSource("me/tables", {"cache_dir": tmp_path / "cached"}, DataOptions(dataset_config="a"))
        assert sequences_of(encode_data(source, ENCODER, tmp_path / "tokens"), ENCODER) == clean[:1]


def test_processes_give_the_same_tokens_warnings_and_faults(tmp_path, monkeypatch, caplog):
    rows = [{"prompt": str(number), "completion": "a" * (number % 9)} for number in range(300)]
    rows[290] |= {"tools": [{"name": "f"}], "late": 1}
    (data := tmp_path / "data.jsonl").write_text(lines(rows))
    (bad := tmp_path / "bad.jsonl").write_text(lines([*rows[:5], {}, *rows[:130], {}]))
    monkeypatch.setattr(parallel, "_SECONDS_ALONE", 0)
    outcomes = []
    for cpus in ([0], [0, 1, 2]):
        monkeypatch.setattr(parallel, "allowed_cpus", lambda cpus=cpus: cpus)
        caplog.clear()
        outcomes.append((encoded(data, tmp_path / "tokens", ENCODER).digest, caplog.messages))
        with pytest.raises(InvalidArgument, match=r"^Line 6 of .*\nLine 137 of"):
            encoded(bad, tmp_path / "tokens", ENCODER)
    assert outcomes[0] == outcomes[1]
    assert "not used: late." in caplog.text


@pytest.mark.slow
def test_ranks_share_the_work_and_all_hear_of_a_fault(tmp_path):
    rows = [{"text": str(number)} for number in range(500)]
    (data := tmp_path / "data.jsonl").write_text(lines(rows))
    (bad := tmp_path / "bad.jsonl").write_text(lines([*rows[:200], {}]))

    def on_rank(encoder=ENCODER):
        from shardwise.cli.finetune import chunks, parallel

        seen, real = [], chunks.pack
        parallel._SECONDS_ALONE, chunks.pack = 0, lambda each: seen.append(each) or real(each)
        sw.Mesh(dp=3)
        tokens = parallel.on_first_rank_with_help(lambda: encoded(data, tmp_path / "tokens", encoder))
        share = len(seen)
        with pytest.raises(InvalidArgument, match=r"^Line 201 of"):
            parallel.on_first_rank_with_help(lambda: encoded(bad, tmp_path / "tokens", encoder))
        return tokens.digest, share

    digest = encoded(data, tmp_path / "alone", ENCODER).digest
    assert sw.launch(on_rank, ranks=3) == [(digest, 128 + 116), (digest, 128), (digest, 128)]
