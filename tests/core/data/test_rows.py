import csv
import gzip
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groupmesh.config.data import Columns
from groupmesh.config.sources import HubDataset
from groupmesh.data.rows import read_rows
from groupmesh.data.schedule import row_for_slot
from groupmesh.data.snapshot import IndexedSnapshot, write_snapshot
from groupmesh.errors import UserError
from tests.support.builders import write_lines

CLEAN = [("Wie viel, 三?", "007"), ("Two\nlines", "1.50")]
CSV = 'prompt,answer\n"Wie viel, 三?",007\n"Two\nlines",1.50\n'
JSONL = '{"prompt": "Wie viel, 三?", "answer": "007"}\n{"prompt": "Two\\nlines", "answer": 1.50}\n'
ARRAY = "[\n" + JSONL.replace("}\n{", "},\n{") + "]"


def read(*sources, **columns):
    sources = [s if isinstance(s, HubDataset) else str(s) for s in sources]
    return [row for _, row in read_rows(sources, Columns(**columns))]


def pairs(*sources, **columns):
    return [
        (row["messages"][-1]["content"], row["ground_truth"]) for row in read(*sources, **columns)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", ARRAY)])
def test_encodings_and_line_endings(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert pairs(tmp_path / name) == CLEAN


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'sep=;\nprompt;answer\nWie viel, 三?;007\n"Two\nlines";1.50'),
        ("a.TSV", 'prompt\tanswer\nWie viel, 三?\t007\n"Two\nlines"\t1.50\n'),
        ("a.csv", "Question\nMy sums, 2026\n,\n" + CSV.replace("007\n", "007\n\n,\n")),
        ("a.csv", CSV.replace("prompt,answer", ' Question , "Ground Truth"')),
        ("a.csv", CSV.replace("007\n", "007,,\nprompt,answer\n")),
        ("a.jsonl", "\n" + JSONL.replace("}\n", "}\n \n").replace("prompt", "Prompt")),
        ("a.json", JSONL),
        ("a.jsonl", ARRAY),
        ("a.jsonl.gz", JSONL),
    ],
)
def test_ordinary_variants_read_like_the_clean_file(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
    assert pairs(tmp_path / name) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,answer\nok,1\ncaf\xe9,2", "line 3: not UTF-8"),
        ("a.csv", b"prompt,answer\n1,000 + 1,1001", "line 2: 3 cell"),
        ("a.csv", b"prompt,answer\na,1\nExported today", "line 3: 1 cell"),
        ("a.csv", b'prompt,answer\n"open,1\nb,2', "line 2: unexpected end"),
        ("a.csv", b"prompt,Prompt\na,b", "same name"),
        ("a.csv", b"text,label\na,1", "data.prompt_key"),
        ("a.csv", b"prompt,answer\n", "has no rows"),
        ("a.jsonl", b"", "has no rows"),
        ("a.jsonl", b'{"prompt": "a"}\n[1]', "line 2: expected an object"),
        ("a.jsonl", b'{"prompt": " "}', "line 1: the prompt is empty"),
        ("a.jsonl", b'{"text": "a"}', "the row has 'text'"),
        ("a.jsonl", b'{"prompt": [{"content": "a"}]}', "needs a `role`"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": }]', "line 2: not JSON"),
        ("a.parquet", b"nope", "not a readable Parquet"),
        ("a.xlsx", b"", "not a readable .xlsx"),
        ("a.txt", b"", "unknown format"),
    ],
)
def test_bad_files_are_refused_by_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_a_row_past_the_limit_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        read(write_lines(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "a" * 2**24}]))


VERL = [
    {
        "prompt": [
            {"role": "system", "content": "S", "name": "n"},
            {"role": "user", "content": "a"},
        ],
        "data_source": "gsm",
        "reward_model": {"style": "rule", "ground_truth": "1"},
        "extra_info": {"tools_kwargs": {"calc": {"x": 1}}},
    },
    {
        "prompt": [{"role": "user", "content": "b"}],
        "data_source": "qa",
        "reward_model": {"ground_truth": "2"},
        "extra_info": {"tools_kwargs": {"search": {"y": 2}}},
    },
]


def test_parquet_and_hub_datasets_read_like_their_json_source(tmp_path):
    source = read(write_lines(tmp_path / "a.jsonl", VERL))
    assert [(row["ground_truth"], row["data_source"]) for row in source] == [
        ("1", "gsm"),
        ("2", "qa"),
    ]
    (tmp_path / "hub").mkdir()
    table = pyarrow.Table.from_pylist(VERL)
    pyarrow.parquet.write_table(table, tmp_path / "hub/train.parquet")
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "hub/train.parquet") == source
    for folder in ("hub", "saved"):
        assert read(HubDataset(dataset=str(tmp_path / folder))) == source


def test_gsm8k_named_columns_and_globs(tmp_path):
    write_lines(
        tmp_path / "1.jsonl", [{"question": "q", "answer": "So 2.\n#### 1,200", "m": {"k": 5}}]
    )
    write_lines(tmp_path / "2.jsonl", [{"question": "r", "answer": 0, "m": {"k": [6]}, "id": "x"}])
    assert pairs(tmp_path / "*.jsonl") == [("q", "1,200"), ("r", "0")]
    assert [row["id"] for row in read(tmp_path / "*.jsonl")] == ["0", "x"]
    assert pairs(tmp_path / "2.jsonl", prompt_key="ID", answer_key="m.k") == [("x", [6])]
    assert read(tmp_path / "1.jsonl", system_prompt="S")[0]["messages"][0]["content"] == "S"


def test_a_snapshot_gives_every_row_every_column(tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl", [{"prompt": "a\u2028", "x": 1}, {"prompt": "b", "y": 2}]
    )
    write_snapshot(tmp_path / "copy", read_rows([str(path)], Columns()))
    rows = IndexedSnapshot(tmp_path / "copy")
    assert len(rows) == 2 and rows[1]["columns"] == {"x": None, "y": 2}


CELL = st.text('ab,;"\t|\né ', max_size=8).map(lambda text: f"x{text}x")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_table_reads_back_and_has_the_digest_of_its_json(tmp_path_factory, rows, delimiter):
    folder = tmp_path_factory.mktemp("table")
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "answer"), *rows])
    (folder / "a.json").write_text(json.dumps([{"prompt": p, "answer": a} for p, a in rows]))
    assert pairs(folder / "a.csv") == rows
    copies = (read_rows([str(folder / name)], Columns()) for name in ("a.csv", "a.json"))
    assert len({write_snapshot(folder / "copy", rows) for rows in copies}) == 1


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 300), st.integers(0, 9), st.integers(0, 5))
def test_every_epoch_visits_every_row_once(rows, seed, epoch):
    slots = range(epoch * rows, (epoch + 1) * rows)
    assert sorted(row_for_slot("digest", seed, rows, slot) for slot in slots) == list(range(rows))


def test_the_schedule_is_the_one_that_stored_runs_rely_on():
    assert [row_for_slot("d", 0, 1000, slot, slot // 3) for slot in range(5)] == [
        582,
        608,
        213,
        840,
        474,
    ]
