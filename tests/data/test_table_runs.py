"""End-to-end regression tests for tables that could silently produce wrong results."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from clbench.cli import main
from clbench.data.filtering import row_filters
from clbench.data.images import augmentation


@pytest.fixture
def tables(tmp_path):
    return shutil.copytree(Path(__file__).parent / "tables", tmp_path / "tables")


@pytest.fixture
def run(tables, tmp_path):
    """Runs a table, and returns the run directory and its record."""

    def run_table(name, method="lora", *settings):
        output_directory = tmp_path / f"out-{len(list(tmp_path.glob('out-*')))}"
        options = [
            "--benchmark",
            str(tables / name),
            "--backbone",
            "tiny",
            "--method",
            method,
            "--out",
            str(output_directory),
        ]
        assert main(["run", *options, "--set", "epochs=2", "device=cpu", *settings]) == 0
        (record,) = output_directory.glob("*/run.json")
        return record.parent, json.loads(record.read_text())

    return run_table


def read_scores_and_losses(run_directory):
    return (run_directory / "scores.csv").read_text(), (run_directory / "losses.csv").read_text()


def read_output(capsys):
    captured = capsys.readouterr()
    return " ".join((captured.out + captured.err).split())


def write_filtered_table(path, *words):
    """Writes a copy of the table without the lines that contain any of `words`, and returns its name."""
    lines = [line for line in path.read_text().splitlines() if not any(word in line for word in words)]
    path.with_name("filtered.csv").write_text("\n".join(lines))
    return "filtered.csv"


def test_wild_rows_on_test_images_change_nothing(run, tables, capsys):
    leaky_directory, record = run("plain.csv", "zaf", f"wild.source={tables / 'wild_is_test.csv'}")
    assert record["dropped_rows"] == {row_filters.WILD_LEAKED: 4}
    assert read_output(capsys).count(f"4 rows {row_filters.WILD_LEAKED}") == 1
    filtered_name = write_filtered_table(tables / "wild_is_test.csv", "4.png", "5.png", "6.png", "7.png")
    clean_directory, clean_record = run("plain.csv", "zaf", f"wild.source={tables / filtered_name}")
    assert read_scores_and_losses(leaky_directory) == read_scores_and_losses(clean_directory)
    assert record["fingerprints"] == clean_record["fingerprints"]


def test_a_training_copy_of_a_test_photograph_changes_nothing(run, tables, capsys):
    leaky_directory, record = run("same_photo.csv")
    assert record["dropped_rows"] == {row_filters.TRAIN_LEAKED: 1}
    assert read_output(capsys).count(row_filters.TRAIN_LEAKED) == 1
    clean_directory, _ = run(write_filtered_table(tables / "same_photo.csv", "photos/0.png"))
    assert read_scores_and_losses(leaky_directory) == read_scores_and_losses(clean_directory)


def test_a_column_named_subset_is_the_split(run):
    assert read_scores_and_losses(run("subset_column.csv")[0]) == read_scores_and_losses(run("plain.csv")[0])


def test_all_test_rows_are_evaluated_verbatim(run, tables):
    run_directory, record = run("cleaned_away.csv")
    test_rows = pd.read_csv(tables / "cleaned_away.csv").query("split == 'test'")
    columns = ["image", "positive", "negative"]
    assert pd.read_csv(run_directory / "triplets.csv")[columns].values.tolist() == test_rows[columns].values.tolist()
    assert (len(test_rows), record["dropped_rows"]) == (4, {})


def test_captions_with_equal_tokens_are_rejected_or_counted(run, tables, tmp_path, capsys):
    options = ["--benchmark", str(tables / "same_tokens.csv"), "--backbone", "tiny", "--method", "lora"]
    assert main(["run", *options, "--out", str(tmp_path / "rejected")]) == 2
    assert "both captions become the same tokens" in read_output(capsys)
    with (tables / "plain.csv").open("a", encoding="utf-8") as file:
        file.write("color,photos/7.png,红色的汽车,蓝色的汽车,test\n")
    run_directory, record = run("plain.csv")
    assert (len(pd.read_csv(run_directory / "triplets.csv")), record["dropped_rows"]) == (
        4,
        {row_filters.SAME_TOKENS: 1},
    )


@pytest.mark.parametrize(
    ("settings", "expect_flips"),
    [([], False), (["augment=paper"], False), (["augment=paper", "flip_any_image=true"], True)],
)
def test_images_are_not_flipped_if_captions_mention_a_direction(run, monkeypatch, settings, expect_flips):
    flipped_images = []
    monkeypatch.setattr(augmentation.ImageOps, "mirror", lambda image: flipped_images.append(image) or image)
    run("sides.csv", "lora", *settings)
    assert bool(flipped_images) == expect_flips
