"""The wild sources of the paper's benchmarks, and user-supplied wild files."""

import pytest

from clbench import UserError
from clbench.data.filtering.row_filters import BadImageFilter
from clbench.data.selection import Selection
from clbench.data.wild.files import read_wild_captions, read_wild_file
from clbench.data.wild.selection import select_wild
from clbench.objectives.matching.selection import MatchingTaskSelector
from clbench.settings import make_settings
from clbench_benchmarks import vg_7


def get_image_names(stages):
    return [[row.image for row in rows] for rows in stages]


def test_wild_sources_select_the_expected_rows(data):
    benchmark = vg_7.load(data)
    stages = [benchmark.tasks["state"]["train"][:20], benchmark.tasks["size"]["train"][10:]]

    def select_wild_rows(source, size=None):
        settings = make_settings({"wild.source": source, "wild.size": size})
        selection = Selection([], BadImageFilter(), MatchingTaskSelector.build_wild_rows)
        return select_wild(benchmark, stages, settings, selection).rows

    assert [len(rows) for rows in select_wild_rows("released")] == [40, 40]
    assert get_image_names(select_wild_rows("clean")[:1]) == get_image_names([benchmark.tasks["state"]["train"]])
    assert [len(rows) for rows in select_wild_rows("released", size=7)] == [7, 7]
    assert select_wild_rows("current") == stages
    generated, shuffled = select_wild_rows("generated"), select_wild_rows("ungrammatical")
    assert get_image_names(generated) == get_image_names(shuffled) == get_image_names(stages)
    assert generated != shuffled
    for generated_row, shuffled_row in zip(generated[0], shuffled[0], strict=True):
        assert generated_row.positive.split()[-1] in benchmark.words.nouns
        assert sorted(generated_row.negative.split()) == sorted(shuffled_row.negative.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wild.csv", 'image,caption\na.jpg,NA\nb/c.jpg,"007, café"\n'),
        ("wild.csv", "\ufeffMy pictures\r\n\r\nCaption;Image\r\nNA;a.jpg\r\n;\r\n007, café;b\\c.jpg\r\n"),
        ("wild.tsv", "image\tpositive\tnegative\na.jpg\tNA\tNA\nb/c.jpg\t007, café\t007, café\n"),
        ("wild.jsonl", '{"image": "a.jpg", "caption": "NA"}\r\n\r\n{"caption": "007, café", "image": "b/c.jpg"}'),
    ],
)
def test_wild_table_formats_are_equivalent(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_wild_file(tmp_path / name).rows == [("a.jpg", "NA", "NA"), ("b/c.jpg", "007, café", "007, café")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,cat\n", "no header row"),
        ("image,caption\na.jpg,cat, dog\n", "row 2: more cells"),
        ("image,caption,\n1.png,a cat,\n2.png,big, red car\n", "row 3: more cells"),
        ("image,caption\n\na.jpg,\n", "row 3: the caption is empty"),
        ('image,caption\na.jpg,"cat\nb.jpg,dog\n', "invalid CSV"),
    ],
)
def test_ambiguous_wild_table_is_rejected(tmp_path, text, message):
    (tmp_path / "wild.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_wild_file(tmp_path / "wild.csv")


def test_conceptual_captions_need_no_header(tmp_path):
    path = tmp_path / "Validation_GCC-1.1.0-Validation.tsv"
    captions = ['"open sign , lit', "caption", 'a 12" cake ; iced']
    path.write_text("".join(f"{caption}\thttps://example.org/a.jpg?w=1,2\r\n" for caption in captions))
    assert read_wild_captions(path) == tuple(captions)
    path.write_text("title\tfilepath\na bus\t1.jpg\n")
    with pytest.raises(UserError, match="no header row with the columns caption"):
        read_wild_captions(path)
