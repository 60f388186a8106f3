"""The canonicalization of SigLIP's prompts, and the validation of a run's classes."""

import pytest

from clbench.data.benchmark import Benchmark
from clbench.data.classes import Classes, LabelledImage
from clbench.data.images import ImageArrays
from clbench.data.selection import Task
from clbench.errors import UserError
from clbench.objectives.classification.canonical_prompts import CanonicalClasses
from clbench.objectives.classification.objective import Classification
from clbench.objectives.classification.prompts import prepare_classes
from clbench.objectives.classification.selection import load_task_splits
from clbench.planning.preparation import _compute_data_fingerprint
from clbench.settings import Settings
from support import make_small_blip


def prepare_task_classes(task_classes, canonicalizes_prompts=False, **settings):
    """Returns the prepared classes of a benchmark that has a learned task for each of `task_classes`."""
    classes_by_task = {f"task{index}": classes for index, classes in enumerate(task_classes)}
    tasks = {task: {"train": [LabelledImage("x", classes.names[0])]} for task, classes in classes_by_task.items()}
    benchmark = Benchmark(tasks, ImageArrays({}), "", objective="classification", classes=classes_by_task)
    backbone = make_small_blip()
    backbone.canonicalizes_prompts = canonicalizes_prompts
    tasks = load_task_splits(benchmark, Settings(**settings))
    return [task.classes for task in prepare_classes(tasks, benchmark, Settings(**settings), backbone)]


@pytest.mark.parametrize(
    ("template", "name", "expected_prompt"),
    [
        ('a photo of the number: "{}".', "0 - zero", "a photo of the number 0 zero"),
        ("A {}, a type of_pet.", "Great_Pyrenees", "a great pyrenees a type of pet"),
        ("{} { x }\t{}'s", " F/A-18 ", "fa18 x fa18s"),
        ("{}.", "tench, Tinca tinca", "tench, tinca tinca"),
        ("«{}»", "Crème {} brûlée!", "«crème brûlée»"),
    ],
)
def test_names_and_templates_are_canonicalized_separately(template, name, expected_prompt):
    assert CanonicalClasses((name,), (template,)).get_prompts() == [expected_prompt]


def test_prompts_are_canonicalized_only_if_the_backbone_requires_it():
    classes = Classes(("Wet_cat", "dog", "red", "blue!"), ("On {}.",))
    assert prepare_task_classes([classes], False) == [classes]
    first_group, second_group = prepare_task_classes([classes], True, class_groups=2)
    assert first_group.names == ("Wet_cat", "dog")
    assert first_group.get_prompts() + second_group.get_prompts() == ["on wet cat", "on dog", "on red", "on blue"]


def test_canonicalization_changes_the_data_fingerprint():
    images, backbone = ImageArrays({}), make_small_blip()
    fingerprints = set()
    for classes in (Classes(("cat", "dog")), CanonicalClasses(("cat", "dog"))):
        objective = Classification([Task("pets", [], [], classes=classes)], images, backbone, Settings())
        fingerprints.add(_compute_data_fingerprint(objective, images, uses_images=False))
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [(("cat", "dog", "cat++"), "'cat' and 'cat\\+\\+' both become 'cat'"), (("cat", "?"), "'\\?' becomes empty")],
)
def test_names_that_become_equal_or_empty_after_canonicalization_are_rejected(names, message):
    prepare_task_classes([Classes(names)], False)
    with pytest.raises(UserError, match=f"{message}.*canonicalized"):
        prepare_task_classes([Classes(names)], True)


@pytest.mark.parametrize(
    ("task_names", "settings", "message"),
    [
        ([("cat", "dog"), ("red",)], {}, "'task1' has fewer than two classes.*Set labels=seen"),
        ([("cat",)], {"labels": "seen"}, "every prediction would be correct. Add a class"),
        ([("cat",), ("Cat",)], {"labels": "all"}, "every prediction would be correct"),
        ([("cat", "dog")], {"class_groups": 2}, "every prediction would be correct.*labels=seen"),
        ([("cat", "dog")], {"class_groups": 3, "labels": "seen"}, "exceeds the 2 classes"),
        # Both words are unknown to the tokenizer.
        ([("cat", "owl"), ("dog", "yak")], {"labels": "seen"}, "'owl' of task 'task0' and the class 'yak'"),
        ([("cat",), ("cat++",)], {"labels": "all", "canonicalizes_prompts": True}, "same prompt tokens.*canonicalized"),
    ],
)
def test_degenerate_label_space_is_rejected(task_names, settings, message):
    with pytest.raises(UserError, match=message):
        prepare_task_classes([Classes(names) for names in task_names], **settings)


@pytest.mark.parametrize("labels", ["seen", "all"])
def test_tasks_with_one_class_are_accepted_in_a_shared_label_space(labels):
    task_classes = [Classes(("cat",)), Classes(("dog",))]
    assert prepare_task_classes(task_classes, labels=labels) == task_classes
