"""Task selection for matching: drops the triplets whose two captions have the same token ids."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from clbench.data.filtering.row_filters import SAME_TOKENS, drop_rows
from clbench.data.selection import Task, TaskSelector, TaskSplits
from clbench.data.triplets import Triplet
from clbench.errors import UserError
from clbench.models.inputs import Tokenizer

#: Whether each (positive, negative) pair has equal token ids. Every run of a sweep checks the same pairs.
_equal_tokens_cache: WeakKeyDictionary[Tokenizer, dict[tuple[str, str], bool]] = WeakKeyDictionary()


class MatchingTaskSelector(TaskSelector):
    samples_noun = "triplets"

    def drop_unscorable_rows(self, task: TaskSplits, split: str) -> list[Triplet]:
        rows = task.splits[split]
        if self.settings.keep_equal_captions:
            return rows
        ties = find_equal_token_pairs(rows, self.backbone.tokenizer)
        dropped_rows = self.selection.dropped_rows
        scorable_rows = drop_rows(rows, lambda row: (row.positive, row.negative) in ties, SAME_TOKENS, dropped_rows)
        if not scorable_rows:
            raise UserError(
                f"Task '{task.name}' has no {split} triplet that can be scored: in each, both captions become the "
                f"same tokens, as '{rows[0].positive}' and '{rows[0].negative}' do. Use a backbone whose vocabulary "
                "and maximum length cover them, or exclude the task with the setting tasks."
            )
        return scorable_rows

    @staticmethod
    def build_wild_rows(samples: list[Triplet], tasks: list[Task]) -> list[Triplet]:
        return samples


def find_equal_token_pairs(rows: Iterable[Triplet], tokenizer: Tokenizer) -> set[tuple[str, str]]:
    """Returns the (positive, negative) pairs of `rows` whose captions have the same token ids."""
    is_tied = _equal_tokens_cache.setdefault(tokenizer, {})
    pairs = {(row.positive, row.negative) for row in rows}
    uncached_pairs = [pair for pair in pairs if pair not in is_tied]
    captions = list({caption for pair in uncached_pairs for caption in pair})
    token_ids = dict(zip(captions, tokenizer.encode(captions), strict=True))
    for positive, negative in uncached_pairs:
        is_tied[positive, negative] = token_ids[positive] == token_ids[negative]
    return {pair for pair in pairs if is_tied[pair]}
