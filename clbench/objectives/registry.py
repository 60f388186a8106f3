"""The objectives that a benchmark can name."""

from clbench.data.benchmark import Benchmark
from clbench.data.selection import Selection
from clbench.errors import UserError, make_unknown_name_error
from clbench.models.backbone import Backbone
from clbench.objectives.classification.objective import Classification
from clbench.objectives.matching.objective import Matching
from clbench.objectives.objective import Objective
from clbench.settings import Settings, flatten

OBJECTIVES: dict[str, type[Objective]] = {objective.name: objective for objective in (Matching, Classification)}


def get_objective_class(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise make_unknown_name_error("objective", name, OBJECTIVES)
    return OBJECTIVES[name]


def select_tasks(benchmark: Benchmark, settings: Settings, backbone: Backbone) -> Selection:
    """Selects a run's tasks by the rules of the benchmark's objective, and rejects settings of other objectives."""
    objective = get_objective_class(benchmark.objective)
    values, defaults = flatten(settings), flatten(Settings())
    for other in OBJECTIVES.values():
        for key in other.setting_keys:
            if key not in objective.setting_keys and values[key] != defaults[key]:
                raise UserError(
                    f"The setting {key} is for {other.name}, but this benchmark's objective is {objective.name}. "
                    f"Remove {key}={values[key]}."
                )
    return objective.selector_class(benchmark, settings, backbone).select()
