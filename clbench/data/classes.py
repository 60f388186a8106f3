"""The sample of a classification benchmark, and a task's classes."""

from dataclasses import dataclass
from typing import NamedTuple

DEFAULT_TEMPLATE = "a photo of a {}."


class LabelledImage(NamedTuple):
    """An image name and its class name."""

    image: str
    label: str
    #: The task's name. It is empty until task selection sets it.
    task: str = ""


@dataclass(frozen=True)
class Classes:
    """A task's class names, and its prompt templates. Training uses the first template."""

    names: tuple[str, ...]
    templates: tuple[str, ...] = (DEFAULT_TEMPLATE,)

    def get_prompts(self, template_index: int = 0) -> list[str]:
        return [self.templates[template_index].replace("{}", name) for name in self.names]
