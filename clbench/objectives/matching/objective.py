"""Matching: the model predicts, for a triplet's positive and negative caption separately, whether it matches."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from clbench.data.loading.collation import Collator, ImageAndTexts
from clbench.data.selection import Task
from clbench.models.backbone import compute_match_probability
from clbench.models.inputs import Batch
from clbench.objectives.image_text_predictor import ImageTextPredictor
from clbench.objectives.matching.selection import MatchingTaskSelector
from clbench.objectives.matching.validation import MatchingDataChecker
from clbench.objectives.objective import Evaluation, Objective

MAX_CAPTIONS_PER_BATCH = 1024


class TripletCollator(Collator):
    def collate_labeled(self, samples: Sequence[ImageAndTexts]) -> list[Any]:
        """The labels are (2 * triplets,): 1 for each positive caption, and 0 for the negative that follows it."""
        return [self(samples), torch.tensor([1, 0]).repeat(len(samples))]


class Matching(Objective):
    """The logits are (captions, 2), for no match and a match.

    The scores are (triplets, 2): the log-odds of a match for the positive and for the negative caption.
    """

    name = "matching"
    samples_file = "triplets.csv"
    index_column = "triplet"
    sample_columns = ("image", "positive", "negative")

    selector_class = MatchingTaskSelector
    checker_class = MatchingDataChecker
    predictor_class = ImageTextPredictor
    hub_tag = "image-text-matching"
    card_summary = "This model predicts whether a caption matches an image."
    card_methods = ("score",)

    def make_collator(self, **fields: Any) -> Collator:
        return TripletCollator(**fields)

    def own_logits(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        """Each tensor is (2, 2), for the triplet's two captions."""
        return list(logits.chunk(len(batch)))

    def distance(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return F.l1_loss(compute_match_probability(logits), compute_match_probability(teacher_logits))

    def score(self, evaluation: Evaluation) -> list[np.ndarray]:
        """Encodes each image once, for all of its captions in all tasks."""
        pairs_by_task = [self._get_image_caption_pairs(self.tasks[index]) for index in evaluation.task_indices]
        batch_rows = self._group_into_batches(chain.from_iterable(pairs_by_task))
        batches = evaluation.loader(batch_rows, replace(self.collator, augment="none"))
        logits = torch.cat([evaluation.model(batch.to(evaluation.device)) for batch in batches])
        log_odds = (logits[:, 1] - logits[:, 0]).cpu().numpy()

        scored_pairs = [(image, caption) for rows in batch_rows for image, *captions in rows for caption in captions]
        log_odds_by_pair = dict(zip(scored_pairs, log_odds, strict=True))
        return [np.array([log_odds_by_pair[pair] for pair in pairs]).reshape(-1, 2) for pairs in pairs_by_task]

    def build_score_table(self, scores: np.ndarray, task: Task) -> pd.DataFrame:
        """Each of a triplet's two captions is classified independently, and has a weight of 0.5."""
        positive, negative = scores.T
        correctness = 0.5 * (positive > 0) + 0.5 * (negative <= 0)
        return pd.DataFrame({"positive_score": positive, "negative_score": negative, "right": correctness})

    def compute_metrics(self, scores: np.ndarray, task: Task) -> dict[str, float]:
        positive, negative = scores.T
        correct_count = int((positive > negative).sum())
        return super().compute_metrics(scores, task) | {"pairwise_accuracy": 100 * correct_count / len(scores)}

    def _get_image_caption_pairs(self, task: Task) -> list[tuple[str, str]]:
        """Returns the positive and then the negative pair of each evaluated triplet.

        A text-only backbone ignores the image, so there the caption replaces it and is scored only once.
        """
        pairs = [(image, caption) for image, *captions in task.evaluation for caption in captions]
        return [(caption, caption) for _, caption in pairs] if self.collator.image_size is None else pairs

    def _group_into_batches(self, pairs: Iterable[tuple[str, str]]) -> list[list[ImageAndTexts]]:
        """Batches the images by their number of distinct captions, sorted by caption length to reduce padding."""
        captions: dict[str, set[str]] = defaultdict(set)
        for image, caption in pairs:
            captions[image].add(caption)

        rows_by_caption_count: dict[int, list[ImageAndTexts]] = defaultdict(list)
        for image in sorted(captions, key=lambda image: max(map(len, captions[image]))):
            rows_by_caption_count[len(captions[image])].append((image, *sorted(captions[image])))

        batches = []
        for caption_count, rows in rows_by_caption_count.items():
            batch_size = max(1, min(2 * self.settings.batch_size, MAX_CAPTIONS_PER_BATCH // caption_count))
            batches += [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        return batches
