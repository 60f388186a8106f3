"""`fetch` for torchvision datasets, with torchvision's download code and a mocked network."""

import shutil
from urllib.error import URLError

import pytest
from torchvision import datasets

from clbench import UserError
from clbench.tools.fetch import fetch
from clbench_benchmarks import cifar100, mtil
from small_datasets import WRITERS, compute_md5


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Mocks the network, so that the test sends no request."""

    class Server:
        def __init__(self):
            self.files = {}
            self.requests = []

        def retrieve(self, url, path):
            self.requests.append(url)
            name = url.rpartition("/")[2]
            if name not in self.files:
                raise URLError("the source is down")
            shutil.copy(self.files[name], path)

    mock = Server()
    monkeypatch.setattr(datasets.utils, "_get_redirect_url", lambda url, max_hops: url)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", mock.retrieve)
    return mock


@pytest.fixture
def data(tmp_path, monkeypatch, server):
    """An empty data directory. The server has only CIFAR-100."""
    WRITERS["cifar100"](tmp_path / "source", monkeypatch)
    archive = tmp_path / "cifar-100-python.tar.gz"
    shutil.make_archive(tmp_path / "cifar-100-python", "gztar", tmp_path / "source")
    monkeypatch.setattr(datasets.CIFAR100, "tgz_md5", compute_md5(archive))
    server.files[archive.name] = archive
    return tmp_path / "data"


def test_dataset_is_fetched_once(data, server):
    assert list(fetch(data, ["cifar100"], []).state) == ["fetched"]
    assert list(fetch(data, ["cifar100"], []).state) == ["present"]
    assert len(server.requests) == 1
    assert [path.name for path in data.iterdir()] == ["cifar-100-python"]
    assert len(cifar100.load(data).tasks["cifar100"]["test"]) == 8


def test_unavailable_datasets_report_their_layout_and_do_not_block_others(data, server):
    with pytest.raises(UserError) as error_info:
        fetch(data, ["mtil"], [])
    lines = dict(line.split(": ", 1) for line in str(error_info.value).splitlines())
    assert set(lines) == set(mtil.TASKS) - {"cifar100"}
    assert f"fill {data / 'stanford_cars'} with cars_train/" in lines["cars"]
    assert f"can't be fetched. To supply your own copy, fill {data / 'SUN397'} with" in lines["sun397"]
    assert datasets.SUN397._DATASET_URL not in server.requests
    assert f"the source is down>. To supply your own copy, fill {data / 'dtd'} with dtd/images" in lines["dtd"]
    assert [path.name for path in data.iterdir()] == ["cifar-100-python"]


def test_existing_datasets_are_validated_and_not_downloaded(tmp_path, monkeypatch, server):
    for write in WRITERS.values():
        write(tmp_path, monkeypatch)
    assert list(fetch(tmp_path, ["mtil", "x-tail"], []).state) == ["present"] * 11
    shutil.rmtree(tmp_path / "food-101/meta")
    with pytest.raises(UserError, match="can't be read as Food101"):
        fetch(tmp_path, ["mtil"], [])
    assert (tmp_path / "food-101/images").is_dir()
    assert not server.requests


def test_failed_extraction_leaves_no_files(data, monkeypatch):
    def extract_partially(archive, directory, remove_finished):
        (data / directory / "cifar-100-python").mkdir()
        raise OSError("No space left on device")

    monkeypatch.setattr(datasets.utils, "extract_archive", extract_partially)
    with pytest.raises(UserError, match="No space left"):
        fetch(data, ["cifar100"], [])
    assert not list(data.iterdir())


def test_mirror_prevents_upstream_requests(data, server):
    with pytest.raises(UserError, match="cannot use a mirror"):
        fetch(data, ["cifar100"], [], mirror="http://127.0.0.1")
    assert not server.requests


def test_reading_never_downloads(data, server):
    (data / "cifar-100-python").mkdir(parents=True)
    with pytest.raises(UserError, match="clbench data fetch"):
        cifar100.load(data).tasks["cifar100"]
    assert not server.requests
