"""Expands a request into a plan: a list of run configs with all of their settings. It loads no data."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

from clbench.data.wild.selection import SOURCES
from clbench.errors import UserError, make_unknown_name_error
from clbench.planning.method import Method, parse_method
from clbench.planning.request import Request
from clbench.planning.sources import Source, find_source
from clbench.settings import (
    FULL_FINE_TUNING,
    LOCAL_SETTINGS,
    MACHINE_SETTINGS,
    PROTOCOLS,
    Settings,
    flatten,
    make_settings,
)
from clbench.training.numerics import NUMERICS
from clbench.user_code.path_options import compute_path_digest, find_paths, mask_paths, replace_paths_with_digests
from clbench.user_code.references import Code, merge_files
from clbench.user_code.source_snapshot import Snapshot, make_snapshot
from clbench.utils import registry
from clbench.utils.digests import compute_json_digest

#: The settings of a step-based schedule. Setting `epochs` replaces their presets.
STEP_SCHEDULE_SETTINGS = ("steps", "closing_step", "warmup_steps")
#: Limits each of the three names in a run id, which must be a valid directory name.
MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class RunConfig:
    """The part of a run's configuration that is independent of its data and its machine.

    The run id is `id_prefix` and a hash of `compute_settings_digest()` and the data, weight and code fingerprints.
    """

    benchmark: Source
    backbone: Source
    method: Method
    label: str
    protocol: str
    seed: int
    #: The default settings from the backbone, the protocol, the benchmark and the method.
    presets: Mapping[str, Any]
    #: The user's values, which override the presets.
    overrides: Mapping[str, Any]
    #: The content digest at planning time of each path among the option values, by the path as written.
    path_digests: Mapping[str, str] = field(default_factory=dict)
    #: Defaults that depend on the machine or the data, for keys with neither a preset nor an override.
    runtime_defaults: Mapping[str, Any] = field(default_factory=dict)
    #: The overrides that removed conflicting presets. They change the run even if they have their default values.
    preset_replacing_keys: tuple[str, ...] = ()

    @property
    def values(self) -> dict[str, Any]:
        """The unvalidated presets, overrides and runtime defaults, by dotted key."""
        return {**self.presets, **self.overrides, **self.runtime_defaults}

    @cached_property
    def settings(self) -> Settings:
        return make_settings(self.values)

    def get_changed_keys(self) -> list[str]:
        """Returns the keys whose values differ from those of the same run without overrides."""
        defaults = flatten(make_settings(self.presets)) | self.method.get_option_defaults() | dict(self.presets)
        return [
            key
            for key, value in self.get_effective_settings().items()
            if key not in MACHINE_SETTINGS and (value != defaults.get(key) or key in self.preset_replacing_keys)
        ]

    def get_effective_settings(self) -> dict[str, Any]:
        """Returns the validated value of every setting and plugin option that this run reads, by dotted key."""
        return self._get_general_settings() | self.method.resolve_options(self.values)

    def get_portable_settings(self) -> dict[str, Any]:
        """Returns the settings and options that affect the results, with all paths masked."""
        excluded_keys = {*LOCAL_SETTINGS, *self.method.get_output_keys()}
        settings = {key: value for key, value in self.get_effective_settings().items() if key not in excluded_keys}
        if "wild.source" in settings and settings["wild.source"] not in SOURCES:
            settings["wild.source"] = "table"
        return settings | mask_paths(self.method.get_path_candidates(self.values), self.path_digests)

    def apply_default(self, key: str, value: Any) -> "RunConfig":
        """Returns a config with the runtime default `key=value`, unless `key` already has a value."""
        if key in self.values:
            return self
        return replace(self, runtime_defaults={**self.runtime_defaults, key: value})

    @property
    def names(self) -> tuple[str, str, str]:
        return self.benchmark.name, self.backbone.name, self.method.name

    @cached_property
    def id_prefix(self) -> str:
        """The start of the run's id. It is the same on every machine, with or without the data."""
        settings = replace(self, runtime_defaults={}).get_portable_settings()
        del settings["precision"]
        digest = compute_json_digest([*self.names, self.seed, self.protocol, NUMERICS, settings])
        parts = [re.sub(r"[^A-Za-z0-9+-]+", "-", name).strip("-")[:MAX_NAME_LENGTH] for name in self.names]
        return f"{'_'.join(parts)}_seed{self.seed}_{digest[:6]}"

    def compute_settings_digest(self) -> str:
        """Returns a digest of the effective settings, in which each path option is replaced by its content digest."""
        path_options = replace_paths_with_digests(self.method.get_path_candidates(self.values), self.path_digests)
        return compute_json_digest([self.id_prefix, self.get_portable_settings(), path_options])

    def compute_code_fingerprint(self) -> str:
        """Returns a digest of the method's code, its path options' contents, and a user's benchmark and backbone."""
        source_codes = [source.code.fingerprint for source in (self.benchmark, self.backbone) if source.code]
        return compute_json_digest([self.method.fingerprint, source_codes, sorted(self.path_digests.values())])

    def get_code_by_reference(self) -> dict[str, Code]:
        """Returns the code of each plugin, and of a user-defined benchmark or backbone, by reference."""
        codes = {part.reference: part.code for part in self.method.parts}
        for source in (self.benchmark, self.backbone):
            if source.code is not None:
                codes[source.reference] = source.code
        return codes

    @property
    def has_user_code(self) -> bool:
        return any(code.files for code in self.get_code_by_reference().values())

    def find_changed_paths(self) -> list[str]:
        """Returns the paths among the option values whose content has changed since planning."""
        digests = self.path_digests
        return [path for path, digest in digests.items() if compute_path_digest(Path(path).expanduser()) != digest]

    def make_snapshots(self) -> dict[str, Snapshot]:
        """Returns a snapshot of each piece of user code, by reference."""
        snapshots = {
            reference: make_snapshot(code) for reference, code in self.get_code_by_reference().items() if code.files
        }
        for manifest, code in snapshots.values():
            if code == self.method.parts[0].code:
                manifest.is_learner = True
                manifest.option_keys = self.method.learner_info.option_keys
                options = self.method.resolve_options(self.values)
                paths = find_paths([options[key] for key in manifest.option_keys.values()])
                manifest.contents = {path: digest for path, digest in self.path_digests.items() if path in paths}
        return snapshots

    def _get_general_settings(self) -> dict[str, Any]:
        is_unused = {"wild.": not self.method.uses_wild, "blend_": self.settings.blend is None}
        unused_prefixes = tuple(prefix for prefix in is_unused if is_unused[prefix])
        return {key: value for key, value in flatten(self.settings).items() if not key.startswith(unused_prefixes)}


def make_plan(request: Request) -> list[RunConfig]:
    """Returns a config for each combination of benchmark, backbone, seed, method and grid point."""
    benchmarks = [find_source("benchmark", text) for text in dict.fromkeys(request.benchmark)]
    backbones = [find_source("backbone", text) for text in dict.fromkeys(request.backbone)]
    methods = [(variant, parse_method(variant.name)) for variant in request.method]
    shared_overrides = flatten(request.set)
    grid = flatten(request.grid)

    plan = []
    compute_digest_cached = cache(compute_path_digest)
    combinations = product(benchmarks, backbones, request.seeds, methods, _expand_grid(grid))
    for benchmark, backbone, seed, (variant, method), point in combinations:
        method_overrides = flatten(variant.set)
        _validate_overrides(shared_overrides | method_overrides, point, request)
        overrides = shared_overrides | method_overrides | point
        defaults = _merge_presets(benchmark, backbone, method, request.protocol)
        presets = _drop_conflicting_presets(defaults, overrides)
        label = variant.label or method.name
        config = RunConfig(benchmark, backbone, method, label, request.protocol, seed, presets, overrides)
        keys = [key for key in overrides if _drop_conflicting_presets(defaults, {key: overrides[key]}) != defaults]
        config = replace(config, preset_replacing_keys=tuple(keys))
        merge_files(config.get_code_by_reference().values())  # raises if two different modules have the same name
        _validate_keys(method_overrides, [config])
        plan.append(replace(config, path_digests=_compute_path_digests(config, request.out, compute_digest_cached)))
    _validate_keys(shared_overrides | grid, plan)
    return plan


def _expand_grid(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    for key in grid:
        if key in MACHINE_SETTINGS:
            raise UserError(f"The setting {key} is not in the run id, so it cannot be swept. Use one --out per value.")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _merge_presets(benchmark: Source, backbone: Source, method: Method, protocol: str) -> dict[str, Any]:
    """Merges the presets of the backbone, the protocol, the benchmark and the learner. Later ones take precedence."""
    trains_everything = method.learner_info.trains_everything
    presets = dict(backbone.declarations.defaults)
    if trains_everything:
        presets |= backbone.declarations.full_fine_tuning or FULL_FINE_TUNING
    presets |= PROTOCOLS[protocol]
    presets |= method.get_protocol_options(protocol)
    presets |= benchmark.declarations.defaults
    if trains_everything:
        presets |= benchmark.declarations.full_fine_tuning
    learner_defaults = method.learner_info.default_settings
    return _drop_conflicting_presets(flatten(presets), learner_defaults) | learner_defaults


def _drop_conflicting_presets(presets: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `presets` without those that would make `lr` or `epochs` in `overrides` ineffective."""
    remaining = dict(presets)
    if "lr" in overrides:
        remaining = {key: value for key, value in remaining.items() if not key.startswith("task_lr.")}
    if _has_epochs(overrides):
        remaining = {key: value for key, value in remaining.items() if key not in STEP_SCHEDULE_SETTINGS}
    return remaining


def _has_epochs(values: Mapping[str, Any]) -> bool:
    return "epochs" in values and make_settings({"epochs": values["epochs"]}).epochs > 0


def _validate_overrides(fixed_values: Mapping[str, Any], point: Mapping[str, Any], request: Request) -> None:
    for key in point:
        if key in fixed_values:
            raise UserError(f"The setting {key} has both a value and a grid. Remove one of them.")
    overrides = {**fixed_values, **point}
    if "checkpoint" in overrides and len(set(request.backbone)) > 1:
        raise UserError(f"checkpoint requires one backbone, got {', '.join(request.backbone)}. Run each separately.")
    if _has_epochs(overrides) and make_settings({"steps": overrides.get("steps")}).steps is not None:
        raise UserError("The settings epochs and steps both set the training length of a task. Set only one of them.")


def _validate_keys(overrides: Mapping[str, Any], plan: Sequence[RunConfig]) -> None:
    """Raises UserError for a key of `overrides` that no run in `plan` reads."""
    used_keys = {key for config in plan for key in config.get_effective_settings()}
    used_groups = {key.partition(".")[0] for key in used_keys}
    for key in overrides:
        if key in used_keys:
            continue
        if key in ("blend_warmup", "blend_period"):
            raise UserError(f"The setting {key} has no effect without blend. Set that too, as in blend=0.5.")
        group = key.partition(".")[0]
        is_known_group = group == "wild" or group in registry.find_installed_plugins("method")
        if is_known_group and group not in used_groups:
            methods = ", ".join(dict.fromkeys(config.method.name for config in plan))
            raise UserError(f"The setting {key} has no effect on {methods}. Remove it, or add a method that uses it.")
        raise make_unknown_name_error("setting", key, used_keys)


def _compute_path_digests(config: RunConfig, output_directory: Path, compute: Callable[[Path], str]) -> dict[str, str]:
    """Returns the content digest of each path among the option values, by the path as written."""
    digests = {}
    for key, value in config.method.get_path_candidates(config.values).items():
        for text, path in find_paths(value).items():
            if output_directory.resolve().is_relative_to(path.resolve()):
                raise UserError(
                    f"The option {key} is the directory {path}, whose content is part of the run id, and --out is "
                    "inside it. Choose another --out, or list the option in `outputs` if the plugin only writes there."
                )
            digests[text] = compute(path)
    return digests
