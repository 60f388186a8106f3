"""Hugging Face Parquet datasets that contain their images."""

import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from clbench import UserError
from clbench.data.images import MISSING, UNREADABLE, ImageFolder
from clbench.data.sources import user_directory, user_file
from clbench.data.sources.parquet.image_store import ParquetImageStore
from clbench.utils import table_formats
from dataset_files import encode_image, get_class_names, get_labels, write_files, write_parquet
from support import REAL_DATA_DIRECTORY, needs_real_data

NAMES = ["zebra", "guinea_pig", "cat"]


def write_shard(root, name, labels=(0, 1), names=NAMES, **columns):
    return write_parquet(root / name, {"image": range(len(labels)), "label": labels, **columns}, {"label": names})


def get_red_value(images, name):
    return images.open(name).getpixel((0, 0))[0]


def test_shards_form_one_task_with_correct_images_and_classes(tmp_path):
    class_labels = {"coarse_label": ["wild", "tame"], "fine_label": NAMES}
    shards = {"train-00000-of-00002": [1, 2, 3], "train-00001-of-00002": [4, 5], "test-00000-of-00001": [6, 7]}
    for name, colors in shards.items():
        columns = {"img": colors, "coarse_label": [0] * len(colors), "fine_label": [color % 2 for color in colors]}
        write_parquet(tmp_path / f"my pets/data/{name}.parquet", columns, class_labels, row_group_size=2)
    write_files(tmp_path / "my pets", {"README.md": "", "prompts.csv": "task,template\nmy pets,my {}"})

    benchmark = user_directory.load(tmp_path / "my pets", None)
    assert get_class_names(benchmark) == ("zebra", "guinea pig", "cat")  # In index order, and cat has no image.
    assert benchmark.classes["my-pets"].templates == ("my {}",)
    splits = benchmark.tasks["my-pets"]
    assert [get_red_value(benchmark.images, row.image) for row in splits["train"][::-1]] == [5, 4, 3, 2, 1]
    assert [get_red_value(benchmark.images, row.image) for row in splits["test"]] == [6, 7]
    assert get_labels(benchmark, "test") == ["zebra", "guinea pig"]


@pytest.mark.parametrize(
    "pattern", ["{}.parquet", "default/{}/0000.parquet", "pets_{}.parquet", "pets-{}-00000-of-00001.parquet"]
)
def test_the_split_comes_from_the_file_or_directory_name(tmp_path, pattern):
    for label, split in enumerate(["train", "valid", "test"]):
        write_shard(tmp_path, pattern.format(split), [label])
    benchmark = user_directory.load(tmp_path, None)
    labels = [get_labels(benchmark, split) for split in ("train", "validation", "test")]
    assert labels == [["zebra"], ["guinea pig"], ["cat"]]


@pytest.mark.parametrize("name", ["pets.parquet", "train-00000-of-00001.parquet"])
def test_a_single_file_is_split_by_hash_and_exempt_from_the_table_size_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table_formats, "MAX_TABLE_BYTES", 100)
    benchmark = user_file.load(write_shard(tmp_path, name, [0, 1] * 30), None)
    assert (list(benchmark.tasks), benchmark.split) == ([name.removesuffix(".parquet")], "hash")
    assert 0 < len(get_labels(benchmark, "test")) < len(get_labels(benchmark, "train"))


def test_task_and_split_columns_divide_a_file(tmp_path):
    path = write_shard(tmp_path, "pets.parquet", [0, 1, 2], task=["a", "a", "b"], split=["train", "test", "test"])
    benchmark = user_file.load(path, None)
    assert [classes.names for classes in benchmark.classes.values()] == [("zebra", "guinea pig"), ("cat",)]
    assert [row.label for row in benchmark.tasks["a"]["test"]] == ["guinea pig"]


def test_plain_binary_and_string_columns_need_no_metadata(tmp_path):
    columns = {"jpg": [encode_image("red"), encode_image("blue")], "label": ["guinea_pig", "cat"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "test.parquet")
    benchmark = user_directory.load(tmp_path, None)
    assert get_labels(benchmark, "test") == ["guinea pig", "cat"]
    assert get_red_value(benchmark.images, "test.parquet#0") == 255


def test_triplets_may_contain_their_images(tmp_path):
    path = write_parquet(tmp_path / "test.parquet", {"image": [9], "positive": ["a_b"], "negative": ["c"]})
    benchmark = user_file.load(path, None)
    assert benchmark.tasks["test"]["test"] == [("test.parquet#0", "a_b", "c")]


@pytest.mark.parametrize("rows", ["0,zebra\n1,cat\n", "n00000002,cat\nn00000001,zebra\n"])
def test_class_label_names_that_are_ids_need_classes_csv(tmp_path, rows):
    write_shard(tmp_path, "test.parquet", names=["n00000001", "n00000002"])
    with pytest.raises(UserError, match=r"n00000001.*classes\.csv"):
        user_directory.load(tmp_path, None)
    write_files(tmp_path, {"classes.csv": f"label,name\n{rows}"})
    assert get_labels(user_directory.load(tmp_path, None), "test") == ["zebra", "cat"]


def test_a_test_split_with_withheld_labels_is_not_evaluated(tmp_path):
    write_shard(tmp_path, "validation.parquet")
    write_shard(tmp_path, "test.parquet", [-1, -1])
    benchmark = user_directory.load(tmp_path, None)
    assert (get_labels(benchmark, "test"), benchmark.unlabeled_splits) == ([], ("test",))
    assert get_labels(benchmark, "validation") == ["zebra", "guinea pig"]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("data/test.parquet", {"labels": [0, -1]}, "test.parquet#1: the label is -1"),
        ("data/test.parquet", {"labels": [None, 0]}, "test.parquet#0: the label is null"),
        ("data/test.parquet", {"labels": [3]}, "the label is 3"),
        ("data/test.parquet", {"names": NAMES[::-1]}, "differ in their columns or ClassLabel names"),
        ("data/test-00001-of-00002.parquet", {}, "expected 2 shards"),
        ("data/train-00000-of-00001-ab12.parquet", {}, "expected 1 shards"),
        ("data/extra-00000-of-00001.parquet", {}, "none of the splits"),
        ("data/train_extra-00000-of-00001.parquet", {}, "ambiguous: train or train_extra"),
        ("cropped/test.parquet", {}, "separate dataset configurations: cropped, data"),
    ],
)
def test_inconsistent_dataset_is_rejected(tmp_path, name, arguments, message):
    write_shard(tmp_path, "data/train-00000-of-00001.parquet")
    write_shard(tmp_path, name, **arguments)
    with pytest.raises(UserError, match=message):
        user_directory.load(tmp_path, None)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"artist": [0], "genre": [1]}, "several label columns: artist, genre"),
        ({"caption": ["a cat"]}, "no label column"),
        ({"labels": [[0, 1]]}, "several values"),
        ({"label": [-1]}, "the label is -1"),
        ({"label": [0], "split": ["train"]}, "the file name specifies test"),
        ({"label": [0], "bbox": [[0, 0, 2, 2]]}, "bounding boxes in the columns bbox"),
    ],
)
def test_ambiguous_columns_are_rejected(tmp_path, columns, message):
    class_labels = dict.fromkeys(["artist", "genre", "label"], NAMES)
    with pytest.raises(UserError, match=message):
        user_file.load(write_parquet(tmp_path / "test.parquet", {"image": [1], **columns}, class_labels), None)


def test_git_lfs_pointer_is_rejected(tmp_path):
    write_files(tmp_path, {"data/test-00000-of-00001.parquet": "version https://git-lfs.github.com/spec/v1\n"})
    with pytest.raises(UserError, match="git lfs pull"):
        user_directory.load(tmp_path, None)


def test_digests_depend_on_the_bytes_and_mark_bad_images(tmp_path):
    write_files(tmp_path, {"7.png": encode_image((7, 0, 0))})
    cells = [7, {"bytes": None, "path": "7.png"}, b"not an image", None, {"bytes": None, "path": "absent.png"}]
    path = write_parquet(tmp_path / "test.parquet", {"image": cells, "label": [0] * 5}, {"label": NAMES})
    digests = user_file.load(path, None).images.digests(f"test.parquet#{index}" for index in range(5))
    expected_digest = ImageFolder(tmp_path).digests(["7.png"])["7.png"]
    assert list(digests.values()) == [expected_digest, expected_digest, UNREADABLE, MISSING, MISSING]


def test_threads_forked_processes_and_pickles_read_the_same_images(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"image": range(60)}, row_group_size=4)
    images = ParquetImageStore(tmp_path, "image")
    assert get_red_value(images, "a.parquet#0") == 0

    context = multiprocessing.get_context("fork")
    child_has_read, parent_has_read = context.Event(), context.Event()

    def read_in_child():
        assert [get_red_value(images, f"a.parquet#{index}") for index in (1, 59)] == [1, 59]
        child_has_read.set()
        assert parent_has_read.wait(30)
        assert get_red_value(images, "a.parquet#58") == 58  # The parent's writes have not overwritten the child's.

    child = context.Process(target=read_in_child)
    child.start()
    assert child_has_read.wait(30)
    with ThreadPoolExecutor(8) as pool:
        values = list(pool.map(lambda index: get_red_value(images, f"a.parquet#{index}"), range(60)))
    parent_has_read.set()
    child.join()
    assert (values, child.exitcode) == (list(range(60)), 0)
    assert get_red_value(pickle.loads(pickle.dumps(images)), "a.parquet#33") == 33


def test_a_row_group_is_not_held_in_memory(tmp_path):
    cells = [index.to_bytes(2) * 5000 for index in range(1000)]
    write_parquet(tmp_path / "a.parquet", {"image": cells})
    tracemalloc.start()
    digests = ParquetImageStore(tmp_path, "image").digests(f"a.parquet#{index}" for index in range(1000))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(set(digests.values())) == 1000
    assert peak_bytes < sum(map(len, cells)) / 4


@needs_real_data
def test_cifar100_has_its_splits_names_and_templates():
    benchmark = user_directory.load(REAL_DATA_DIRECTORY / "cifar100-sample", None)
    assert [len(rows) for rows in benchmark.tasks["cifar100-sample"].values()] == [10_000, 0, 10_000]
    classes = benchmark.classes["cifar100-sample"]
    assert (classes.names[:2], len(classes.names), len(classes.templates)) == (("apple", "aquarium fish"), 100, 18)
