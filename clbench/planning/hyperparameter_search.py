"""Builds each method's search space and trials for `clbench tune`."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from clbench.errors import UserError
from clbench.planning.plan import RunConfig, make_plan
from clbench.planning.plugin_info import PluginInfo
from clbench.planning.request import MethodVariant, Request
from clbench.settings import DATA_SETTINGS, MACHINE_SETTINGS, flatten
from clbench.utils.seeding import make_numpy_rng

#: The learning rate is searched between the method's default divided by this factor and multiplied by it.
LR_SEARCH_FACTOR = 10
#: The minimum number of learning rates below the default, and above it.
MIN_LR_COUNT_PER_DIRECTION = 2
#: The settings, and groups of settings, that only affect gradient steps.
STEP_SETTINGS = {
    *("epochs", "steps", "closing_step", "warmup_steps", "batch_size", "first_batch_factor", "drop_last"),
    *("optimizer", "lr", "task_lr", "weight_decay", "label_smoothing", "teacher_dropout"),
    *("augment", "flip_any_image", "blend", "blend_warmup", "blend_period"),
}
#: The settings that only affect where a run executes or what it stores.
NON_SEARCHABLE_SETTINGS = (*MACHINE_SETTINGS, "keep_weights")


@dataclass(frozen=True)
class HyperparameterSearch:
    """The trials of one method."""

    variant: MethodVariant
    label: str
    #: The candidate values of each searched setting, by key. The default comes first.
    space: dict[str, list[Any]]
    #: The values of each trial, by key. The first trial has the defaults.
    points: list[dict[str, Any]]

    def make_variant(self, point: dict[str, Any]) -> MethodVariant:
        """Returns the variant for `point`. Default values stay unset, so that they replace no preset."""
        overrides = {key: value for key, value in point.items() if value != self.space[key][0]}
        return replace(self.variant, set=flatten(self.variant.set) | overrides)

    def find_boundary_keys(self, point: dict[str, Any]) -> list[str]:
        """Returns the numeric keys for which `point` has the lowest or the highest value of all trials."""
        keys = []
        for key, value in point.items():
            tried = {other[key] for other in self.points if _is_number(other[key])}
            if len(tried) > 1 and value in (min(tried), max(tried)):
                keys.append(key)
        return keys


def plan_searches(request: Request, trial_count: int) -> list[HyperparameterSearch]:
    """Returns a search for each method.

    Methods that take gradient steps all get the same number of trials: `trial_count`, or the size of their smallest
    space. Other methods have no learning rate to search, so they may get fewer trials, and do not limit the budget.
    """
    _validate_request(request)
    # With one seed and no grid, the plan has one run for each method.
    plan = make_plan(replace(request, seeds=request.seeds[:1], grid={}))
    spaces = [_build_search_space(config, request, trial_count) for config in plan]

    for key in flatten(request.grid):
        if not any(key in space for space in spaces):
            make_plan(request)  # raises a more specific error if the key is unknown, or also has a fixed value
            raise UserError(f"The setting {key} has no effect on the scores of these methods. Remove its grid.")
    labels = [config.label for config in plan]
    for label in labels:
        if labels.count(label) > 1:
            raise UserError(f"Two methods have the label '{label}'. Pass each once, or set their labels in a --config.")

    points_by_method = [_select_points(space, trial_count) for space in spaces]
    point_counts = [len(points) for config, points in zip(plan, points_by_method, strict=True) if _takes_steps(config)]
    budget = min(point_counts, default=trial_count)
    return [
        HyperparameterSearch(variant, label, space, points[:budget])
        for variant, label, space, points in zip(request.method, labels, spaces, points_by_method, strict=True)
    ]


def _validate_request(request: Request) -> None:
    if len(set(request.benchmark)) > 1 or len(set(request.backbone)) > 1:
        raise UserError("tune takes one benchmark and one backbone. Use a separate --out for each combination.")
    all_overrides = [flatten(request.set), flatten(request.grid), *(flatten(variant.set) for variant in request.method)]
    if any("eval_split" in values for values in all_overrides):
        raise UserError("tune selects on validation data and then runs on test data. Remove the setting eval_split.")
    for key in flatten(request.grid):
        if key in DATA_SETTINGS:
            raise UserError(f"The setting {key} changes the data, so its trials are not comparable. Use --set for it.")


def _build_search_space(config: RunConfig, request: Request, trial_count: int) -> dict[str, list[Any]]:
    """Returns the validated candidates for `lr`, for the plugins' `search_space` and for the keys of the grid."""
    defaults = config.get_effective_settings()
    ranges = {"lr": _make_learning_rates(defaults["lr"], trial_count)}
    for plugin in config.method.infos:
        ranges |= _get_declared_ranges(plugin)
    ranges |= {key: values for key, values in flatten(request.grid).items() if key in defaults}

    space = {}
    for key, values in ranges.items():
        if key in config.overrides or not _affects_scores(key, config):
            continue
        if key == "epochs" and config.settings.steps is not None:
            raise UserError(f"{config.label} has steps={config.settings.steps} here. Search steps instead of epochs.")
        space[key] = [defaults[key]]
        for raw_value in values:
            value = replace(config, overrides={**config.overrides, key: raw_value}).get_effective_settings()[key]
            if value not in space[key]:
                space[key].append(value)
    return space


def _takes_steps(config: RunConfig) -> bool:
    return config.method.learner_info.takes_steps and config.settings.epochs > 0


def _affects_scores(key: str, config: RunConfig) -> bool:
    if key in NON_SEARCHABLE_SETTINGS:
        return False
    if config.settings.epochs == 0:  # only the pre-trained model is evaluated
        return key in ("image_size", "precision")
    return _takes_steps(config) or key.partition(".")[0] not in STEP_SETTINGS


def _get_declared_ranges(plugin: PluginInfo) -> dict[str, list[Any]]:
    ranges = {}
    for name, values in plugin.search_space.items():
        if name not in plugin.option_keys:
            raise UserError(f"{plugin.name}.search_space has the key '{name}', which is not one of its options.")
        ranges[plugin.option_keys[name]] = values
    return ranges


def _make_learning_rates(default: float, trial_count: int) -> list[float]:
    """Returns log-spaced learning rates around `default`, enough for `trial_count` trials."""
    count_per_direction = max(MIN_LR_COUNT_PER_DIRECTION, trial_count // 2)
    indices = range(-count_per_direction, count_per_direction + 1)
    exponents = [index / count_per_direction for index in indices if index != 0]
    return [float(f"{default * LR_SEARCH_FACTOR**exponent:.3g}") for exponent in exponents]


def _select_points(space: dict[str, list[Any]], trial_count: int) -> list[dict[str, Any]]:
    """Returns the defaults, and then greedily the points with the least used values, independently of any score."""
    first, *unused = product(*(range(len(values)) for values in space.values()))
    make_numpy_rng("tune").shuffle(unused)
    selected = [first]
    usage_counts = Counter(enumerate(first))
    while unused and len(selected) < trial_count:
        point = min(unused, key=lambda indices: sum(usage_counts[pair] for pair in enumerate(indices)))
        unused.remove(point)
        selected.append(point)
        usage_counts.update(enumerate(point))
    return [{key: space[key][index] for key, index in zip(space, point, strict=True)} for point in selected]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
