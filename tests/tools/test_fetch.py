"""`fetch` against a mirror on the loopback interface."""

import io
import json
import pickle
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest

from clbench import UserError
from clbench.cli import main
from clbench.data.sources import visual_genome
from clbench.models.blip import checkpoint
from clbench.tools import fetch as fetch_module
from clbench.utils import download
from clbench_benchmarks import vaw_5, vg_vaw_7

HTML_PAGE = b"\n<!DOCTYPE html><title>Sign in</title>"
STATE_TASK_FILE = "data/Attribute/vaw/state.json"
FIRST, SECOND, WILD = "VG_100K/1.jpg", "VG_100K_2/2.jpg", "VG_100K/3.jpg"
#: The first image is large enough that a dropped connection leaves complete chunks behind.
IMAGES = {FIRST: Random(0).randbytes(3 * 2**20), SECOND: b"second image", WILD: b"wild image"}


def make_annotations(*images):
    return json.dumps([[image, {"POS": ["wet"], "NEG": ["dry"]}] for image in images]).encode()


def make_archive(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        for name, member in members.items():
            file.writestr(name, member)
    return content.getvalue()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path[1:], self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, start))
        if name not in server.files:
            return self.send_error(404)
        content = server.files[name]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start:][: server.drop_after])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("CLBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoint, "load_bert_tokenizer", lambda source: None)
    monkeypatch.setattr(checkpoint, "load_checkpoint", lambda path, *rest: path.read_bytes())
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.url, server.requests, server.drop_after = f"http://127.0.0.1:{server.server_port}", [], None
        server.files = {
            **{
                f"data/{file}.json": make_annotations(FIRST, SECOND)
                for task in vg_vaw_7.FILES.values()
                for file in task
            },
            **{f"model_base{name}.pth": b"weights" for name in ("", "_capfilt_large", "_nlvr")},
            "data/split_file.pickle": pickle.dumps({"image_splits": {FIRST: 0, SECOND: 2}}),
            "zero_shot.json": make_annotations(WILD),
            "images.zip": make_archive({FIRST: IMAGES[FIRST], WILD: IMAGES[WILD], "VG_100K/unused.jpg": b"unused"}),
            "images2.zip": make_archive({SECOND: IMAGES[SECOND]}),
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(tmp_path, mirror):
    def run(benchmarks=("vaw-5",), backbones=(), copies=()):
        return fetch_module.fetch(tmp_path / "data", benchmarks, backbones, copies, mirror.url)

    return run


def test_default_fetches_paper_files_once_and_keeps_only_used_images(tmp_path, mirror, fetch):
    table = fetch([], [])
    assert (len(table), set(table.state)) == (12 + 3 + 3, {"fetched"})
    assert sorted(name for name, _ in mirror.requests) == sorted(mirror.files)
    expected_files = {name: content for name, content in mirror.files.items() if name.endswith((".json", ".pickle"))}
    assert read_files(tmp_path / "data") == expected_files | {f"images/{name}": image for name, image in IMAGES.items()}
    assert vaw_5.load(tmp_path / "data").split == "released"
    reference_file = tmp_path / "usual"
    reference_file.touch()
    assert (tmp_path / "cache/model_base.pth").stat().st_mode == reference_file.stat().st_mode

    mirror.requests.clear()
    assert (set(fetch([], []).state), mirror.requests) == ({"present"}, [])


def test_backbone_only_fetch_downloads_no_data(tmp_path, mirror, fetch):
    assert list(fetch([], ["blip-nlvr"]).path) == [str(tmp_path / "cache/model_base_nlvr.pth")]
    assert mirror.requests == [("model_base_nlvr.pth", 0)]


def test_files_come_from_upstream_without_mirror(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(fetch_module, "ZAF_REPOSITORY_URL", f"{mirror.url}/repository/")
    monkeypatch.setattr(fetch_module, "VISUAL_GENOME_URL", f"{mirror.url}/vg/")
    monkeypatch.setattr(checkpoint, "RELEASE_BASE_URL", f"{mirror.url}/blip/")
    upstream_paths = {"data": "repository/datasets/vl-checklist", "zero": "repository/configs/continual", "imag": "vg"}
    mirror.files = {f"{upstream_paths.get(name[:4], 'blip')}/{name}": content for name, content in mirror.files.items()}
    assert set(fetch_module.fetch(tmp_path / "data", ["vaw-5"], ["blip"]).state) == {"fetched"}


def test_interrupted_download_resumes_on_retry_and_in_next_command(tmp_path, mirror, fetch, monkeypatch):
    mirror.drop_after = 2**20 + 100
    monkeypatch.setattr(download, "RETRIES", 1)
    with pytest.raises(UserError, match=r"images\.zip.*incomplete.*Repeat the command.*--visual-genome"):
        fetch()
    assert not (tmp_path / "data/images" / FIRST).exists()
    mirror.drop_after = None
    fetch()
    assert [start >> 20 for name, start in mirror.requests if name == "images.zip"] == [0, 1, 0, 2]
    assert read_files(tmp_path / "data/images") == IMAGES


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (STATE_TASK_FILE, None, r"404.*put it at .*state\.json"),
        (STATE_TASK_FILE, HTML_PAGE, "a web page"),
        (STATE_TASK_FILE, b'[["a.jpg", {"PO', "not valid JSON"),
        ("images2.zip", None, "404.*--visual-genome"),
        ("images2.zip", HTML_PAGE, "a web page.*--visual-genome"),
        ("images2.zip", make_archive({SECOND: b"image"})[:-30], "not a valid zip archive"),
        ("model_base.pth", HTML_PAGE, "a web page.*checkpoint=PATH"),
        ("model_base.pth", b"", "empty response"),
    ],
)
def test_invalid_response_is_rejected_and_deleted(tmp_path, mirror, fetch, file, content, message):
    valid_content = mirror.files.pop(file)
    mirror.files |= {} if content is None else {file: content}
    with pytest.raises(UserError, match=message):
        fetch(backbones=["blip"])
    mirror.files[file] = valid_content
    fetch(backbones=["blip"])
    assert mirror.requests.count((file, 0)) == 2
    assert read_files(tmp_path / "data/images") == IMAGES


def test_missing_split_file_raises_after_images_are_fetched(tmp_path, mirror, fetch):
    del mirror.files["data/split_file.pickle"]
    with pytest.raises(UserError, match=r"split_file\.pickle.*split by the hash"):
        fetch()
    assert read_files(tmp_path / "data/images") == IMAGES


def test_no_path_escapes_data_directory(tmp_path, mirror, fetch):
    escapes = ["../../escaped.jpg", "VG_100K_2/../../../escaped.jpg", str(tmp_path / "escaped.jpg")]
    mirror.files["images2.zip"] = make_archive(dict.fromkeys([*escapes, SECOND], IMAGES[SECOND]))
    fetch()
    for escape in escapes:
        (tmp_path / "data" / STATE_TASK_FILE).write_bytes(make_annotations(escape))
        with pytest.raises(UserError, match=r"image paths .* escape"):
            fetch()
    assert not list(tmp_path.rglob("escaped.jpg"))


def test_archive_with_missing_image_is_not_downloaded_twice(mirror, fetch):
    mirror.files["images2.zip"] = make_archive({"VG_100K_2/other.jpg": b"other"})
    for _ in range(2):
        with pytest.raises(UserError, match=f"lacks {SECOND}"):
            fetch()
    assert mirror.requests.count(("images2.zip", 0)) == 1


@pytest.mark.parametrize("layout", [SECOND, f"images/{SECOND}", "2.jpg"])
def test_local_copies_replace_download_and_are_not_modified(tmp_path, mirror, fetch, layout):
    user_files = {
        f"vg/{layout}": IMAGES[SECOND],
        "images.zip": mirror.files["images.zip"],
        f"data/images/{WILD}": b"mine",
    }
    user_files[f"data/{STATE_TASK_FILE}"] = make_annotations(FIRST)
    for name, content in user_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    fetch(copies=[tmp_path / "vg", tmp_path / "images.zip"])
    assert not [name for name, _ in mirror.requests if name.endswith(".zip")]
    assert read_files(tmp_path / "data/images") == IMAGES | {WILD: b"mine"}
    assert user_files.items() <= read_files(tmp_path).items()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such directory or archive"),
        (HTML_PAGE, "not a valid zip archive"),
        (make_archive({"thumbnails/2.jpg": b"image"}), "contains none of the images"),
        (make_archive({SECOND: b"image"}).replace(b"image", b"imago"), "can't be extracted"),
        (make_archive({SECOND: bytes(101)}), "the limit for an image"),
    ],
)
def test_invalid_local_copy_is_reported(tmp_path, fetch, monkeypatch, content, message):
    monkeypatch.setattr(visual_genome, "MAX_IMAGE_BYTES", 100)
    if content:
        (tmp_path / "mine.zip").write_bytes(content)
    with pytest.raises(UserError, match=message):
        fetch(copies=[tmp_path / "mine.zip"])
    assert not (tmp_path / "data/images" / SECOND).exists()


def test_concurrent_jobs_download_file_once(tmp_path, mirror):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: download.download_file(f"{mirror.url}/images.zip", tmp_path / "a.zip", ""), range(4)))
    assert (len(mirror.requests), (tmp_path / "a.zip").read_bytes()) == (1, mirror.files["images.zip"])


def test_command_prints_fetched_items(tmp_path, capsys):
    assert main(["data", "fetch", "--data", str(tmp_path), "--benchmark", "scenes", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [{"what": "benchmark scenes", "path": "", "state": "loads"}]
