"""Validates the arguments of `run`, from Python, the command line or a config file."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from clbench.errors import UserError
from clbench.settings import flatten


def to_list(value: Any) -> list[Any]:
    """Converts an iterable to a list, and wraps any other value, including a string or a dict, in one."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | dict)
    return list(value) if is_collection else [value]


def _convert_name_to_variant(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], Field(min_length=1), BeforeValidator(to_list)]
StringOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


@pydantic.with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class MethodVariant:
    """A method with its own label and settings."""

    name: str
    label: str | None = None
    set: dict[str, Any] = field(default_factory=dict)


@pydantic.with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Request:
    """The options of `clbench run`."""

    benchmark: OneOrMore[StringOrPath]
    backbone: OneOrMore[StringOrPath]
    method: OneOrMore[Annotated[MethodVariant, BeforeValidator(_convert_name_to_variant)]]
    out: Path
    seeds: OneOrMore[NonNegativeInt] = field(default_factory=lambda: [0])
    protocol: Literal["fair", "paper"] = "fair"
    data: Path | None = None
    set: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, OneOrMore[Any]] = field(default_factory=dict)
    jobs: PositiveInt = 1
    slurm: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.jobs > 1 and self.slurm is not None:
            raise UserError("Pass --jobs or --slurm, not both. To limit Slurm, use --slurm array_parallelism=N.")


def merge_config(arguments: dict[str, Any]) -> dict[str, Any]:
    """Merges `arguments` into those of the file `arguments["config"]`. `set` and `grid` are merged key by key."""
    explicit = _drop_none(arguments)
    config = _read_config(Path(explicit.pop("config"))) if "config" in explicit else {}
    merged = config | explicit
    for name in ("set", "grid"):
        merged[name] = flatten(config.get(name, {})) | flatten(explicit.get(name, {}))
    return merged


def make_request(arguments: dict[str, Any]) -> Request:
    """Validates the arguments of `run`. None counts as omitted."""
    return validate_arguments(Request, merge_config(arguments), "run")


def validate_arguments[Options](options: type[Options], arguments: dict[str, Any], command: str) -> Options:
    """Builds the dataclass `options` from `arguments`. Raises UserError that names each invalid one."""
    try:
        return TypeAdapter(options).validate_python(_drop_none(arguments))
    except ValidationError as error:
        messages = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()]
        raise UserError(f"{'; '.join(messages)}. See 'clbench {command} --help'.") from None


def _drop_none(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be read as TOML in UTF-8: {error}. See docs/settings.md.") from None
    for name in ("set", "grid"):
        if not isinstance(config.get(name, {}), dict):
            raise UserError(f"{path}: {name} must be a table, as in [{name}]. See docs/settings.md.")
    return config
