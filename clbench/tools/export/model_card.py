"""Renders an exported model's card and its scoring code.

Names come from the user's files, so the templates escape them with the filter `text` or `python`.
"""

import html
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from torch import nn

from clbench.data.classes import DEFAULT_TEMPLATE
from clbench.data.triplets import MAX_WORDS
from clbench.models.blip.model import Blip
from clbench.models.dual_encoder.model import DualEncoder
from clbench.models.inputs import ImageResizer
from clbench.tools.export.public_record import get_public_backbone_name
from clbench.tools.export.restoring import RestoredRun

#: Each of these can start emphasis, a link, a table, a formula or an emoji in the middle of a line.
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\*_~\[\]|$#:@]")


def render_scoring_code(restored: RestoredRun, export_directory: str | Path) -> str | None:
    """Returns code that scores with `export_directory` using only transformers and peft, or None for custom modules.

    The code defines a function for each of the objective's `card_methods`.
    """
    template_path = restored.objective_class.predictor_class.scoring_template
    if restored.added or template_path is None:
        return None
    model = restored.model
    is_resized_by_pillow = True
    if isinstance(model.fit_image, ImageResizer):
        is_resized_by_pillow = model.fit_image.processor.backend == "pil"
    return _render_template(
        template_path,
        model_directory=str(export_directory),
        model=model,
        record=restored.record,
        methods=restored.objective_class.card_methods,
        cleans_captions=restored.record.cleans_captions,
        has_adapter=bool(restored.lora),
        has_linear_head=isinstance(model.head, nn.Linear),
        is_dual_encoder=isinstance(model, DualEncoder),
        has_vision_tower=model.image_size is not None,
        is_resized_by_pillow=is_resized_by_pillow,
        padding=model.tokenizer.padding or True,
        max_words=MAX_WORDS,
        default_template=DEFAULT_TEMPLATE,
    )


def render_model_card(restored: RestoredRun, needs_trust_code: bool) -> str:
    """Returns the card in Markdown. `needs_trust_code` is whether `load_run` requires `trust_code=True`."""
    record = restored.record
    return _render_template(
        Path(__file__).with_name("README.md.jinja"),
        record=record,
        backbone=get_public_backbone_name(record),
        learned_tasks=[task.name for task in record.tasks[: restored.after_task]],
        after_task=restored.after_task,
        is_final=restored.after_task == record.learned_task_count,
        task=restored.task,
        objective=restored.objective_class,
        code=render_scoring_code(restored, "."),
        needs_trust_code=needs_trust_code,
        is_blip=isinstance(restored.model, Blip),
    )


def _render_template(path: Path, **context: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(path.parent),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    )
    environment.filters.update(text=_escape_markdown, python=_format_python_literal)
    return environment.get_template(path.name).render(context)


def _escape_markdown(name: str) -> str:
    """Returns Markdown that renders `name` literally, on one line."""
    one_line = " ".join(name.split())
    escaped = _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", one_line)
    return html.escape(escaped, quote=False).replace("`", "&#96;")


def _format_python_literal(value: str | bool) -> str:
    """Returns a Python literal that can neither end the card's code block nor open a tag."""
    return repr(value).replace("`", r"\x60").replace("<", r"\x3c")
