"""Rewrites the generated sections of docs/ from the source: the settings tables and the plugin reference.

python scripts/generate_docs.py
"""

import ast
import inspect
import re
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from clbench.models.backbone import Backbone
from clbench.settings import LOCAL_SETTINGS, PROTOCOLS, Settings, flatten
from clbench.training.context import TrainingContext
from clbench.training.plugins import Learner, Plugin, Regulariser
from clbench.training.rehearsal import Memory

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
SECTION_PATTERN = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
REFERENCE_CLASSES = (Plugin, Learner, Regulariser, TrainingContext, Memory, Backbone)


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def format_value(value):
    return "none" if value in ((), {}) else str(value).lower()


def get_setting_descriptions():
    """Returns each setting's docstring by its dotted key."""
    schema = TypeAdapter(Settings).json_schema()
    wild_fields = schema["$defs"]["WildSettings"]["properties"]
    fields = schema["properties"] | {f"wild.{name}": field for name, field in wild_fields.items()}
    return {key: field["description"] for key, field in fields.items() if key != "wild"}


def get_section_name(key):
    if key in PROTOCOLS["paper"]:
        return "protocol-settings"
    return "machine-settings" if key in LOCAL_SETTINGS else "settings"


def format_settings(section_name):
    defaults = vars(Settings()) | flatten(Settings())
    values_by_column = {"default": defaults}
    if section_name == "protocol-settings":
        values_by_column = {"`fair`": defaults, "`paper`": PROTOCOLS["paper"]}
    rows = [
        [f"`{key}`", *(format_value(values[key]) for values in values_by_column.values()), description]
        for key, description in get_setting_descriptions().items()
        if get_section_name(key) == section_name
    ]
    return format_table(["setting", *values_by_column, "meaning"], rows)


def get_summary(docstring):
    """Returns the first paragraph of `docstring` on one line."""
    return " ".join((docstring or "").split("\n\n")[0].split())


def describe_member(node, source_lines):
    """Returns the signature and the docstring or `#:` comment of a class body's statement."""
    if isinstance(node, ast.FunctionDef):
        is_property = any(ast.unparse(decorator) == "property" for decorator in node.decorator_list)
        parameters = [argument.arg for argument in node.args.args[1:]]
        if node.args.vararg:
            parameters.append(f"*{node.args.vararg.arg}")
        if node.args.kwarg:
            parameters.append(f"**{node.args.kwarg.arg}")
        signature = node.name if is_property else f"{node.name}({', '.join(parameters)})"
        return signature, get_summary(ast.get_docstring(node))
    if isinstance(node, ast.AnnAssign | ast.Assign):
        name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
        comment = re.search(r"( *#:.*\n)*\Z", "".join(source_lines[: node.lineno - 1]))[0]
        signature = f"{name} = {ast.unparse(node.value)}" if node.value else name
        return signature, get_summary(comment.replace("#:", ""))
    return "", ""


def format_class(cls):
    """Returns a section with the public, documented members that `cls` itself defines."""
    source_lines, _ = inspect.getsourcelines(cls)
    members = [describe_member(node, source_lines) for node in ast.parse("".join(source_lines)).body[0].body]
    rows = [[f"`{signature}`", summary] for signature, summary in members if summary and not signature.startswith("_")]
    table = format_table(["member", "description"], rows)
    return f"\n## `{cls.__name__}`\n\nIn `{cls.__module__}`. {get_summary(cls.__doc__)}\n\n{table}"


def generate_page(text):
    """Returns `text` with its generated sections up to date."""
    generators = {
        name: partial(format_settings, name) for name in ("settings", "machine-settings", "protocol-settings")
    }
    generators["plugin-reference"] = lambda: "".join(map(format_class, REFERENCE_CLASSES))
    return SECTION_PATTERN.sub(lambda match: match[1] + generators[match[2]]() + match[3], text)


if __name__ == "__main__":
    for path in DOCS_DIRECTORY.glob("*.md"):
        path.write_text(generate_page(path.read_text(encoding="utf-8")), encoding="utf-8")
