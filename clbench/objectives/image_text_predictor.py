"""The predictor of matching and classification runs, each of which supports both `score` and `classify`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from clbench.data.classes import DEFAULT_TEMPLATE, Classes
from clbench.data.triplets import clean_caption
from clbench.errors import UserError, make_unknown_name_error
from clbench.models.backbone import Backbone, compute_match_probability
from clbench.objectives.classification.canonical_prompts import CanonicalClasses
from clbench.objectives.classification.classifier import Classifier
from clbench.objectives.classification.prompts import get_class_ids
from clbench.objectives.predictor import AnyImage, Predictor
from clbench.results.record import RunRecord

Texts = str | Iterable[str]


class ImageTextPredictor(Predictor):
    scoring_template = Path(__file__).with_name("scoring.py.jinja")

    def __init__(self, model: Backbone, record: RunRecord) -> None:
        super().__init__(model, record)
        self._classes_type = CanonicalClasses if record.canonicalizes_prompts else Classes
        #: The classes of each task, in the run's order. Empty for a matching run.
        self.classes: dict[str, Classes] = {}
        for task in record.tasks:
            if task.classes and task.templates:
                self.classes[task.name] = self._classes_type(tuple(task.classes), tuple(task.templates))
        self._cached_classifier: tuple[torch.device, Classifier] | None = None

    @torch.no_grad()
    def score(self, image: AnyImage, captions: Texts) -> pd.DataFrame:
        """Returns a row for each caption, with the `log_odds` and the `probability` that it matches `image`."""
        captions = _to_text_list(captions, "captions")
        texts = [clean_caption(caption) for caption in captions] if self.record.cleans_captions else captions
        if not all(texts):
            raise UserError(f"Cannot score captions={captions}: the run's caption cleaning leaves one of them empty.")
        logits = self.model(self.build_batch(image, texts)).cpu()
        log_odds = (logits[:, 1] - logits[:, 0]).tolist()
        probabilities = compute_match_probability(logits).tolist()
        return pd.DataFrame({"caption": captions, "log_odds": log_odds, "probability": probabilities})

    @torch.no_grad()
    def classify(
        self, image: AnyImage, task: Texts | None = None, classes: Texts | None = None, templates: Texts | None = None
    ) -> pd.DataFrame:
        """Returns a row for each class, with its `task`, `label`, `score` and `probability`.

        The classes are those of the tasks in `task`, by default all, or else `classes`, whose prompts come from
        `templates`. A class that several tasks share has one row, under the first.
        """
        # A `Rescorer` identifies classes by the run's class ids, so the user's classes are appended.
        tasks = list(self.classes.items())
        if classes is not None and task is None:
            task_indices = [len(tasks)]
            tasks.append(("", self._build_user_classes(classes, templates)))
        elif classes is None and templates is None:
            task_indices = self._get_task_indices(task)
        else:
            raise UserError("Pass either task, or classes with optional templates, and not both.")

        batch = self.build_batch(image, [""], shares_captions=True)  # The classifier supplies the captions.
        classifier = self._get_classifier([task_classes for _, task_classes in tasks])
        (scores,) = classifier(batch, task_indices).cpu()
        all_rows = [(name, label) for name, task_classes in tasks for label in task_classes.names]
        rows = [all_rows[index] for index in classifier.get_label_space(task_indices).class_indices.tolist()]
        table = pd.DataFrame(rows, columns=["task", "label"])
        table["score"] = scores.tolist()
        are_logits = not hasattr(self.model, "rescorer")
        table["probability"] = scores.softmax(0).tolist() if are_logits else np.nan
        return table

    def compute_export_error(self, functions: dict[str, Any], image_path: Path) -> float:
        captions, templates = ["Red circle", "a small cross above a square"], ["A photo of a {}", "a drawn {}"]
        errors = [functions["score"](image_path, captions).numpy() - self.score(image_path, captions).log_odds]
        if "classify" in functions:
            expected_scores = self.classify(image_path, classes=captions, templates=templates).score
            errors.append(functions["classify"](image_path, captions, templates).numpy() - expected_scores)
        return np.abs(np.concatenate(errors)).max()

    def _build_user_classes(self, names: Texts, templates: Texts | None) -> Classes:
        templates = [DEFAULT_TEMPLATE] if templates is None else _to_text_list(templates, "templates")
        for template in templates:
            if "{}" not in template:
                raise UserError(f"The template '{template}' has no {{}} for the class name. Add one.")
        return self._classes_type(tuple(_to_text_list(names, "classes")), tuple(templates))

    def _get_task_indices(self, task: Texts | None) -> list[int]:
        available_names = list(self.classes)
        if not available_names:
            raise UserError(f"The tasks of {self.record.run} have no classes. Pass your own as classes=[...].")
        requested_names = available_names if task is None else _to_text_list(task, "task")
        for name in requested_names:
            if name not in available_names:
                raise make_unknown_name_error("task", name, available_names)
        return [index for index, name in enumerate(available_names) if name in requested_names]

    def _get_classifier(self, task_classes: list[Classes]) -> Classifier:
        """Reuses the previous call's classifier, with its prompt embeddings, if the device and classes are the same."""
        if self._cached_classifier is not None:
            device, classifier = self._cached_classifier
            if device == self.device and classifier.classes == task_classes:
                return classifier
        class_ids = get_class_ids(task_classes, keep_equal_classes=True)
        for index, task in enumerate(self.record.tasks):
            if task.class_ids is not None:
                class_ids[index] = task.class_ids
        classifier = Classifier(self.model, task_classes, class_ids)
        self._cached_classifier = self.device, classifier
        return classifier


def _to_text_list(value: Texts, parameter_name: str) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UserError(f"Invalid {parameter_name}={texts}: expected one or more strings, each not blank.")
    return texts
