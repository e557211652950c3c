import base64
import functools
import hashlib
import http.server
import json
import sys
import threading
import zipfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from groupmesh.config.data import Columns
from groupmesh.config.sources import HubDataset
from groupmesh.config.vision import Vision
from groupmesh.data.archive import UploadedFolder, archive_media
from groupmesh.data.media import storing
from groupmesh.data.rows import read_rows
from groupmesh.errors import UserError
from groupmesh.media.marks import marks_in, shortened
from tests.support.builders import write_lines
from tests.support.vision import film, noise, saved

PNG = saved(noise(1))
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
MARK = f"<image:{hashlib.sha256(PNG).hexdigest()}>"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/sub").mkdir(parents=True)
    (tmp_path / "data/sub/a b.png").write_bytes(PNG)
    (tmp_path / "data/clip.mp4").write_bytes(film([noise(n) for n in range(10)]))
    (tmp_path / "outside.png").write_bytes(PNG)
    return tmp_path / "data"


def read(folder, source, *files):
    stored = storing(folder.parent / "media", Vision(), *files)
    given = source if isinstance(source, HubDataset) else str(source)
    return [row for _, row in read_rows([given], Columns(), stored)]


def content_of(folder, row):
    return read(folder, write_lines(folder / "rows.jsonl", [row]))[0]["messages"][-1]["content"]


def with_parts(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<image>What?", "images": ["sub/a b.png"]},
        {"prompt": "<image>What?", "Images": [{"image": "sub\\a b.png"}]},
        {"prompt": "<image>What?", "images": [{"bytes": None, "path": "./sub/a b.png"}]},
        {"prompt": "<image>What?", "images": URL, "videos": []},
        {"prompt": "What?", "image": URL.rstrip("=")},
        {"prompt": with_parts({"type": "image_url", "image_url": {"url": URL}})},
        {"prompt": with_parts({"type": "input_image", "image_url": URL})},
        {"prompt": with_parts({"type": "image", "image": "sub/a b.png"})},
        {"prompt": with_parts({"type": "image"}), "images": [URL]},
    ],
)
def test_each_way_to_give_an_image_reads_alike(folder, row):
    assert content_of(folder, row) == f"{MARK}What?"


def test_tables_parquet_and_hugging_face_datasets(folder):
    (folder / "a.csv").write_text('prompt,images\nWhat?,"[""sub/a b.png""]"\nWhat?, sub/a b.png \n')
    prompt = [{"role": "user", "content": "<image>What?"}]
    rows = [{"prompt": prompt, "images": [{"bytes": PNG, "path": "gone.png"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    write_lines(
        folder / "a.jsonl", [{"prompt": "What?", "image": (folder / "sub/a b.png").as_uri()}]
    )
    found = [
        row for name in ("a.csv", "a.parquet", "a.jsonl") for row in read(folder, folder / name)
    ]
    assert [row["messages"][0]["content"] for row in found] == [f"{MARK}What?"] * 4
    assert found[2]["columns"] == {"images": [MARK]}
    assert len(list((folder.parent / "media").iterdir())) == 1

    datasets.Dataset.from_dict({"prompt": ["What?"], "image": [noise(1)]}).save_to_disk(
        folder / "d"
    )
    (row,) = read(folder, HubDataset(dataset=str(folder / "d")))
    assert shortened(row["messages"][0]["content"]) == "<image>What?"


def test_images_and_videos_keep_their_places(folder):
    videos = [{"video": "clip.mp4"}, {"video": [URL, "sub/a b.png"]}]
    row = {"prompt": "a<video>b<image>c<video>", "images": [URL], "videos": videos}
    content = content_of(folder, row)
    assert shortened(content) == row["prompt"] and len(set(marks_in(content))) == 3


def test_text_that_looks_like_a_placeholder_or_a_mark_stays_text(folder):
    assert content_of(folder, {"prompt": "SVG has <image>"}) == "SVG has <image>"
    assert not marks_in(content_of(folder, {"prompt": f"a {MARK}"}))


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "<image><image>", "images": [URL]}, "has 2 <image>, and the row 1 image"),
        ({"prompt": "<image>", "images": [URL, URL]}, "has 1 <image>, and the row 2 image"),
        ({"prompt": "<video>", "videos": []}, "has 1 <video>, and the row 0 video"),
        ({"prompt": with_parts({"type": "image"})}, "has 1 <image>, and the row 0 image"),
        ({"prompt": with_parts({"type": "audio"})}, "must be text, an image or a video"),
        ({"prompt": "a", "image": "gone.png"}, "'gone.png': there is no such file"),
        ({"prompt": "a", "image": "sub"}, "no such file"),
        ({"prompt": "a", "image": "a\0b"}, "image 'a"),
        ({"prompt": "a", "image": "../outside.png"}, "outside the dataset's folder"),
        ({"prompt": "a", "image": "link.png"}, "outside the dataset's folder"),
        ({"prompt": "a", "image": "rows.jsonl"}, "not an image"),
        ({"prompt": "a", "image": URL[:900]}, "damaged|base64"),
        ({"prompt": "a", "image": "data:image/png,abc"}, "must be in base64"),
        ({"prompt": "a", "image": 7}, "expected a path"),
        ({"prompt": "a", "video": "rows.jsonl"}, "not a video"),
    ],
)
def test_bad_media_are_refused_by_row(folder, row, problem):
    (folder / "link.png").symlink_to(folder.parent / "outside.png")
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*({problem})"):
        read(folder, write_lines(folder / "rows.jsonl", [{"prompt": "fine"}, row]))


def test_a_url_is_fetched_only_from_where_the_operator_allows(folder, monkeypatch):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *unused):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=folder.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        start = f"http://127.0.0.1:{server.server_port}"
        for allowed, path in [("", "data/sub/a%20b.png"), ("dat", "data/x"), ("data", "data/../x")]:
            monkeypatch.setenv("GROUPMESH_MEDIA_URLS", allowed and f"{start}/{allowed}")
            with pytest.raises(UserError, match="GROUPMESH_MEDIA_URLS"):
                content_of(folder, {"prompt": "a", "image": f"{start}/{path}"})
        assert not asked
        assert (
            content_of(folder, {"prompt": "a", "image": f"{start}/data/sub/a%20b.png"})
            == f"{MARK}a"
        )
        with pytest.raises(UserError, match="301"):
            content_of(folder, {"prompt": "a", "image": f"{start}/data/sub"})
        server.shutdown()


def test_an_archive_stands_in_for_the_files(folder, tmp_path):
    rows = [{"prompt": "a", "images": ["sub/a b.png", str(folder / "sub/a b.png"), URL]}]
    rows += [{"prompt": "b", "videos": ["clip.mp4", ["sub/a b.png"]]}]
    (far := tmp_path / "far").mkdir()
    assert archive_media(write_lines(folder / "rows.jsonl", rows), Columns(), far)
    sent = read(far, write_lines(far / "rows.jsonl", rows), UploadedFolder)
    assert sent == read(folder, folder / "rows.jsonl")
    (folder / "plain.jsonl").write_text(json.dumps({"prompt": "a", "image": URL}))
    assert archive_media(folder / "plain.jsonl", Columns(), far) is None


def test_a_users_own_archive_never_hides_their_files(folder):
    with zipfile.ZipFile(folder / "media.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sub/a b.png", b"stale")
    assert content_of(folder, {"prompt": "a", "image": "sub/a b.png"}) == f"{MARK}a"


@pytest.mark.parametrize(("module", "column"), [("PIL.Image", "image"), ("av", "video")])
def test_a_missing_library_gives_the_install_command(folder, monkeypatch, module, column):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r"line 1: .*pip install '\.\[vision\]'"):
        content_of(folder, {"prompt": "a", column: "clip.mp4"})
