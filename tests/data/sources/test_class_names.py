"""Class ids, class names, and the files and columns that supply the names."""

import csv
import io

import pytest

from clbench import UserError
from clbench.data.sources import user_directory, user_file
from dataset_files import get_class_names, get_labels, write_files

WORDNET_IDS = ["n90000011", "n90000027", "n90000035", "n90000042"]
SHAPES = ("circle", "square", "star", "triangle")
USER_TEMPLATE = {"prompts.csv": "task,template\nfigures,the number {}"}


def load_directories(root, labels, files=None):
    write_files(root, {f"figures/{split}/{label}/0.png": "" for split in ("train", "test") for label in labels})
    return user_directory.load(write_files(root, files or {}), None)


def load_table(root, files=None, splits=("train", "test"), **columns):
    """Loads a table that has, in each split, a row for each position in `columns`."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["task", "image", "split", *columns])
    for split in splits:
        for index, cells in enumerate(zip(*columns.values(), strict=True)):
            writer.writerow(["figures", f"{split}{index}.png", split, *cells])
    write_files(root, {"table.csv": text.getvalue(), **(files or {})})
    return user_file.load(root / "table.csv", None)


def test_wordnet_ids_are_rejected_until_classes_csv_names_them(tmp_path):
    with pytest.raises(UserError, match=r"n90000011.*classes\.csv"):
        load_directories(tmp_path, WORDNET_IDS)
    rows = [f"{label},{name}" for label, name in zip(WORDNET_IDS, SHAPES[::-1], strict=True)]
    benchmark = load_directories(tmp_path, [], {"classes.csv": "\n".join(["label,name", "n90000099,unused", *rows])})
    assert get_class_names(benchmark) == SHAPES[::-1]
    assert benchmark.tasks["figures"]["test"][0] == ("figures/test/n90000011/0.png", "triangle", "")


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "n01440764"],
        ["class_3", "class_7"],
        ["LABEL_0", "LABEL_1"],
        ["c0", "c1", "c2"],
        ["sp_014", "sp_220"],
        ["/m/01g317", "/m/0k4j"],
        ["dog.n.01", "cat.n.01"],
        ["9e107d9d372bb682", "e4d909c290d0fb1c"],
        ["123e4567-e89b-12d3-a456-426614174000", "cat"],
        ["[1, 0]", "[0, 1]"],
    ],
)
def test_identifiers_are_rejected_under_any_template(tmp_path, labels):
    with pytest.raises(UserError, match=r"identifiers instead of class names.*classes\.csv"):
        load_table(tmp_path, USER_TEMPLATE, label=labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["0", "10", "2"],
        ["0.0", "1.0"],
        ["0.0e+00", "1.0e+00"],
        ["3", "cat"],
        ["T1", "T2"],
        ["1 man", "2 men"],
        ["EU", "NA"],
    ],
)
def test_numbers_and_ambiguous_labels_are_names_only_under_the_users_template(tmp_path, labels):
    for files in ({}, {"prompts.csv": "task,template\nfigures,a photo of a {}."}):
        with pytest.raises(UserError, match=r"classes\.csv.*prompts\.csv"):
            load_table(tmp_path, files, label=labels)
    assert get_class_names(load_table(tmp_path, USER_TEMPLATE, label=labels)) == tuple(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["737-800", "747-400", "A300B4", "C-130", "F-16A/B"],
        ["A310", "A320"],
        ["0 - zero", "1 - one"],
        ["0 fingers", "1 finger", "2 fingers"],
        ["1998 Eagle Talon", "2012 BMW M3"],
        ["3-wheeler", "7-eleven"],
        ["grade 1", "grade 2"],
        ["deadbeef", "none", "unknown"],
    ],
)
def test_real_names_are_unchanged(tmp_path, labels):
    assert get_class_names(load_table(tmp_path, label=labels)) == tuple(labels)


@pytest.mark.parametrize(
    ("labels", "expected_names"),
    [
        (["001.Sooty_Albatross", "002.Black_footed_Albatross"], ("Sooty Albatross", "Black footed Albatross")),
        (["10.ant", "9.zebra"], ("zebra", "ant")),
        (["n02085620-Pug", "n02085782-Japanese_spaniel"], ("Pug", "Japanese spaniel")),
        (["01_palm", "03_fist"], ("palm", "fist")),
        (["0_real", "1_fake"], ("real", "fake")),
    ],
)
def test_an_id_before_a_name_orders_the_classes_and_is_not_in_the_prompt(tmp_path, labels, expected_names):
    assert get_class_names(load_directories(tmp_path / "directories", labels)) == expected_names
    assert get_class_names(load_table(tmp_path / "table", label=labels)) == expected_names


@pytest.mark.parametrize(
    "placeholder", ["-1", "-1.0", "-100", "-1.0e+00", "NaN", "N/A", "<NA>", "?", "NA", "None", "unlabeled"]
)
def test_a_placeholder_is_not_a_class(tmp_path, placeholder):
    rows = f"figures,1.png,circle,train\nfigures,2.png,star,train\nfigures,3.png,{placeholder},test\n"
    write_files(tmp_path, {"table.csv": f"task,image,label,split\n{rows}", **USER_TEMPLATE})
    with pytest.raises(UserError, match="is a placeholder"):
        user_file.load(tmp_path / "table.csv", None)


def test_identifier_error_mentions_an_unread_name_file(tmp_path):
    with pytest.raises(UserError, match=r"LOC_synset_mapping\.txt would be ignored.*n90000011.*classes\.csv"):
        load_directories(tmp_path, WORDNET_IDS, {"LOC_synset_mapping.txt": "n90000011 circle, ring"})


def test_classes_csv_can_declare_a_negative_label_a_class(tmp_path):
    benchmark = load_table(tmp_path, {"classes.csv": "label,name\n-1,fake\n1,real"}, label=[1, -1])
    assert get_labels(benchmark, "test") == ["real", "fake"]


@pytest.mark.parametrize("column", ["classname", "Class Name", "label_name", "label_text", "name", "category"])
def test_a_name_column_names_integer_labels_which_order_the_classes(tmp_path, column):
    benchmark = load_table(tmp_path, label=[10, 2, 1], **{column: ["circle", "square", "star"]})
    assert get_labels(benchmark, "test") == ["circle", "square", "star"]
    assert get_class_names(benchmark) == ("star", "square", "circle")


def test_an_id_column_orders_the_classes(tmp_path):
    assert get_class_names(load_table(tmp_path, label=["circle", "star"], class_id=[10, 9])) == ("star", "circle")


def test_a_generic_column_does_not_replace_real_names(tmp_path):
    benchmark = load_table(tmp_path, label=["cat", "dog"], name=["Tom", "Rex"], category=["pet", "pet"])
    assert get_class_names(benchmark) == ("cat", "dog")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"class_id": [0, 1, 2, 3], "label": ["circle", "square", "star", "star"]}, "ids 2 and 3 .* both named 'star'"),
        ({"label": [0, 1], "classname": ["star", "star"]}, "ids 0 and 1 .* both named 'star'"),
        ({"label": ["001.crane", "002.crane"]}, "both named 'crane'"),
        ({"label": [0, 0], "classname": ["star", "circle"]}, "row 3: the class id 0 is named 'circle', but 'star'"),
        ({"label": [0, 1], "classname": ["star", ""]}, "row 3: the classname is empty"),
        ({"label": [0, -1], "classname": ["star", "other"]}, "'-1' .* is a placeholder"),
        ({"label": [0, 1], "classname": ["a", "b"], "label_name": ["a", "c"]}, "have different class names"),
        ({"label": [0, 1], "species": ["cat", "dog"]}, "'species'.* would be ignored"),
    ],
)
def test_inconsistent_ids_and_names_are_rejected(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, USER_TEMPLATE, **columns)


def test_classes_csv_matches_integers_by_value_and_overrides_a_name_column(tmp_path):
    files = {"Classes.CSV": "label,name\n7,crane bird\n1.0e+01,tower crane"}
    benchmark = load_table(tmp_path, files, label=["010", "7.0"], classname=["crane", "crane"])
    assert get_labels(benchmark, "test") == ["tower crane", "crane bird"]


def test_classes_csv_supports_per_task_names(tmp_path):
    files = {"pets/test/0/0.png": "", "pets/test/1/0.png": "", "land/test/sea/0.png": ""}
    files["classes.csv"] = "task,label,name\nfigures,0,star\nfigures,1,circle\npets,0,cat\npets,1,dog"
    benchmark = load_directories(tmp_path, [0, 1], files)
    assert [classes.names for classes in benchmark.classes.values()] == [("star", "circle"), ("sea",), ("cat", "dog")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,name\n1,star\n2,circle", "no row for these labels of the task 'figures': 0"),
        ("label,name\n0,star\n1,star", "both named 'star'"),
        ("label,name\n0,star\n1,circle\n0,square", "row 4: the label 0 is named both"),
        ("label,name\n0,star\n1,", "row 3: the name is empty"),
        ("label,name\n0,n90000011\n1,star", "identifiers instead of class names"),
        ("task,label,name\nfigure,0,star", "unknown task 'figure'. Expected one of figures"),
        ("label,name\n5,star\n6,circle", "would be ignored"),
        ("id,title\n0,star\n1,circle", "would be ignored.*columns label,name"),
    ],
)
def test_invalid_classes_csv_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_directories(tmp_path, [0, 1], {"classes.csv": text, **USER_TEMPLATE})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("zeroshot_classification_templates.json", '{"figures": ["a drawing of a {c}."]}'),
        ("zeroshot_classification_templates.txt", "a drawing of a {c}."),
        ("cupl_prompts.json", '{"star": ["A star has five points."]}'),
        ("figures/prompts.csv", "task,template\nfigures,my {}"),
        ("en_classnames.json", '{"figures": ["round shape", "pointed shape"]}'),
        ("classnames.txt", "circle round shape\nstar pointed shape"),
        ("figures/train/label_map.json", '{"circle": "ring", "star": "star"}'),
    ],
)
def test_unread_template_or_name_file_is_rejected_until_converted(tmp_path, name, text):
    with pytest.raises(UserError, match=rf"{name} would .* write them to \S*(prompts|classes)\.csv"):
        load_directories(tmp_path, ["circle", "star"], {name: text})
    converted_files = {"classes.csv": "label,name\ncircle,ring\nstar,sun", **USER_TEMPLATE}
    if name.endswith("prompts.csv"):
        with pytest.raises(UserError, match="would not be read"):
            load_directories(tmp_path, [], converted_files)
    else:
        assert load_directories(tmp_path, [], converted_files).classes["figures"].get_prompts()[0] == "the number ring"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "1 001.Circle\n2 002.Star\n3 003.Square"),
        ("classes.txt", "circle, star"),
        ("classes.csv", "label,name\n0,circle\n1,star"),
        ("class_to_idx.json", '{"circle": 0, "star": 1}'),
        ("labels.csv", "file,annotator\ntrain0.png,first"),
        ("submission_template.csv", "id,answer"),
        ("prompt_notes.txt", "Try a longer prompt."),
        ("make_templates.py", "print('a {}')"),
    ],
)
def test_a_file_that_would_change_nothing_is_accepted(tmp_path, name, text):
    benchmark = load_table(tmp_path, {name: text}, label=["circle", "star"])
    assert benchmark.classes["figures"].get_prompts() == ["a photo of a circle.", "a photo of a star."]
