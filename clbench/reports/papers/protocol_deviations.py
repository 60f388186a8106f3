"""Lists how runs deviate from the setup of the published values that they are compared with."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.papers.published_values import RELEASED_WILD_ROW_COUNT, get_mtil_tasks
from clbench.results.runs import Run, format_setting_value
from clbench.settings import PROTOCOLS

#: The number of triplets in the released task files. It is known only for this benchmark.
RELEASED_TRIPLET_COUNTS = {"vg-7": 62_950}
MTIL_BACKBONE = "openai/clip-vit-base-patch16"
UNKNOWN_SETUP = "the setup is unknown"


def build_deviation_notes(seed_groups: Sequence[SeedGroup], find_deviations: Callable[[Run], list[str]]) -> list[str]:
    """Returns one note per deviation. A deviation that affects only some rows names them."""
    affected: dict[str, list[SeedGroup]] = {}
    for seed_group in seed_groups:
        for run in seed_group.finished_runs:
            for deviation in find_deviations(run):
                affected.setdefault(deviation, []).append(seed_group)
    notes = []
    for deviation, subset in affected.items():
        scope = _format_scope(subset, seed_groups)
        suffix = f" ({scope})" if scope else ""
        notes.append(f"Deviation from the paper{suffix}: {deviation}.")
    return notes


def find_zaf_deviations(run: Run, ignore_task_order: bool = False) -> list[str]:
    """Returns the deviations of `run` from the ZAF paper. `ignore_task_order` exempts the setting `tasks`."""
    if not run.has_provenance:
        return [UNKNOWN_SETUP]
    paper_settings = PROTOCOLS["paper"]
    settings = {key: value for key, value in run.changed_settings.items() if key not in paper_settings}
    for key, value in paper_settings.items():
        if run.settings.get(key, value) != value:
            settings[key] = run.settings[key]
    if ignore_task_order:
        settings.pop("tasks", None)
    deviations = _find_common_deviations(run, settings)

    if run["split"] == "hash":
        deviations.append("images were split by file name, since the authors' split_file.pickle is missing")
    elif run["split"] == "released+hash":
        deviations.append("images that split_file.pickle lacks were split by file name")
    if run.record is None:
        return deviations

    released_count = RELEASED_TRIPLET_COUNTS.get(run["benchmark"])
    if released_count is not None and run.record.samples != released_count:
        deviations.append(f"the task files have {run.record.samples:,} triplets, not {released_count:,}")
    wild_rows = run.record.wild_rows
    if wild_rows and run.settings.get("wild.source") == "released" and wild_rows[0] != RELEASED_WILD_ROW_COUNT:
        deviations.append(f"the wild set has {wild_rows[0]:,} rows, not {RELEASED_WILD_ROW_COUNT:,}")
    return deviations


def find_mtil_deviations(run: Run) -> list[str]:
    """Returns the deviations of an MTIL `run` from the ZSCL paper."""
    if not run.has_provenance:
        return [UNKNOWN_SETUP]
    # The tasks and the reference data are checked below. The `wild.*` values are also local paths.
    ignored_keys = ("tasks", "wild.source", "wild.captions")
    settings = {key: value for key, value in run.changed_settings.items() if key not in ignored_keys}
    deviations = _find_common_deviations(run, settings)
    if run["backbone"] != MTIL_BACKBONE:
        deviations.append(f"the backbone is {run['backbone']}, not {MTIL_BACKBONE}")

    tasks, all_tasks = get_learned_task_names(run), get_mtil_tasks(1)
    if len(tasks) < len(all_tasks):
        deviations.append(f"only {len(tasks)} of MTIL's {len(all_tasks)} tasks were learned")
    elif tasks not in (all_tasks, get_mtil_tasks(2)):
        deviations.append("the tasks are in neither of MTIL's orders")

    if run["method"] == "zscl":
        rows = ""
        if run.record and run.record.wild_rows:
            rows = f" ({run.record.wild_rows[0]:,} rows)"
        deviations.append(
            f"its reference data{rows} may differ, since clbench can't verify that it is "
            "ImageNet's training images with Conceptual Captions' validation captions"
        )
    return deviations


def get_learned_task_names(run: Run) -> list[str]:
    """Returns the names of the tasks that `run` learns, in order, even if it did not finish."""
    if run.record:
        return [task.name for task in run.record.tasks if task.is_learned]
    return run.task_names[: run.learned_task_count]


def _find_common_deviations(run: Run, settings: dict[str, Any]) -> list[str]:
    deviations = []
    if run["protocol"] != "paper":
        deviations.append(f"protocol {run['protocol']}")
    deviations += [f"{key}={format_setting_value(value)}" for key, value in settings.items()]
    if run.record and run.record.dropped_rows:
        dropped_rows = run.record.dropped_rows
        deviations += [f"{count:,} rows were dropped ({reason})" for reason, count in dropped_rows.items() if count]
    elif run.record is None and run["dropped_rows"]:
        deviations.append(f"{format_setting_value(run['dropped_rows'])} rows were dropped")
    return deviations


def _format_scope(subset: Sequence[SeedGroup], seed_groups: Sequence[SeedGroup]) -> str:
    """Lists the backbones, benchmarks and names in `subset`, omitting each list that covers all `seed_groups`."""
    getters = (itemgetter("backbone"), itemgetter("benchmark"), attrgetter("name"))
    scopes = []
    for getter in getters:
        names = dict.fromkeys(str(getter(seed_group)) for seed_group in subset)
        if len(names) < len({getter(seed_group) for seed_group in seed_groups}):
            scopes.append(", ".join(names))
    return "; ".join(scopes)
