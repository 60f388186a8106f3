"""Plans the runs of `clbench reproduce` for each published table and ablation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from clbench import paper
from clbench.data.selection import resolve_task_order
from clbench.errors import UserError, make_unknown_name_error
from clbench.planning.method import parse_method
from clbench.planning.plan import RunConfig, make_plan
from clbench.planning.plan_table import deduplicate_runs
from clbench.planning.request import Request, make_request, merge_config, to_list
from clbench.planning.sources import find_source
from clbench.reports.papers.order_tables import TABLE6
from clbench.reports.papers.published_values import get_table6_tasks

#: A `method` argument of `run`: a name, or a mapping with a name and a label.
MethodChoice = str | dict[str, str]


@dataclass(frozen=True)
class ReproductionTarget:
    """The runs and tables of one `clbench reproduce` target."""

    #: These run on every backbone.
    methods: tuple[MethodChoice, ...] = ()
    #: These run only on the paper's main backbone.
    main_methods: tuple[MethodChoice, ...] = ()
    #: The report's tables that it prints.
    tables: tuple[str, ...] = ()
    benchmarks: tuple[str, ...] = paper.BENCHMARKS
    backbones: tuple[str, ...] = (paper.MAIN_BACKBONE,)
    #: The named task orders to run in addition to the benchmark's default order.
    orders: tuple[str, ...] = ()
    #: Maps a benchmark to the single value of the setting `tasks` to use, or to None for the default order.
    get_tasks: Callable[[str], str | None] | None = None
    #: The settings with which a method's authors ran it, by name. They apply only on `benchmarks`.
    method_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The setting that an ablation sweeps, and its values unless the user gives a grid.
    sweep_key: str | None = None
    sweep_values: list[Any] = field(default_factory=list)


_FIRST_BENCHMARK = paper.BENCHMARKS[:1]
TARGETS = {
    "table1": ReproductionTarget(paper.TABLE1, tables=("table1",), backbones=paper.BACKBONES),
    "table2": ReproductionTarget(main_methods=paper.TABLE2, tables=("table2",)),
    "table3": ReproductionTarget(main_methods=paper.TABLE3, tables=("table3",)),
    "table4": ReproductionTarget(("joint", *paper.ZERO_SHOT), tables=("table4",), backbones=paper.BACKBONES),
    "table5": ReproductionTarget(
        main_methods=paper.TABLE1, tables=("table5",), benchmarks=_FIRST_BENCHMARK, orders=("order2", "order3")
    ),
    "table6": ReproductionTarget(
        main_methods=TABLE6, tables=("table6",), backbones=("blip-capfilt-l",), get_tasks=get_table6_tasks
    ),
    "all": ReproductionTarget(
        methods=(*paper.TABLE1, *paper.ZERO_SHOT),
        main_methods=paper.TABLE3,
        tables=("table1", "table2", "table3", "zero_shot"),
        backbones=paper.BACKBONES,
    ),
    "alpha": ReproductionTarget(
        main_methods=("zaf",),
        benchmarks=_FIRST_BENCHMARK,
        sweep_key="ema-lora.alpha",
        sweep_values=[0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95],
    ),
    "wild": ReproductionTarget(
        main_methods=("zaf",),
        benchmarks=_FIRST_BENCHMARK,
        sweep_key="wild.source",
        sweep_values=["current", "ungrammatical", "generated", "clean", "released"],
    ),
    "order": ReproductionTarget(
        main_methods=("zaf",), benchmarks=_FIRST_BENCHMARK, orders=("order2", "order3"), sweep_key="tasks"
    ),
    "mtil": ReproductionTarget(
        main_methods=("continual-ft", {"name": "continual-ft+distill", "label": "lwf"}, "wise-ft", "zscl", "rail"),
        tables=("mtil",),
        benchmarks=("mtil",),
        backbones=("openai/clip-vit-base-patch16",),
        orders=("order2",),
        # RAIL's kernel is quadratic in the number of training images: with all of them, it takes 87 GB at task 3.
        method_settings={"rail": {"shots": 16}},
    ),
}


def plan_reproduction(name: str, arguments: dict[str, Any]) -> tuple[Request, list[RunConfig]]:
    """Returns the request and the runs of a target. `arguments` are those of `run`, and add to its methods."""
    if name not in TARGETS:
        raise make_unknown_name_error("target", name, TARGETS)
    target = TARGETS[name]
    user_arguments = merge_config(arguments)
    if target.sweep_key and target.sweep_values and target.sweep_key not in user_arguments["set"]:
        user_arguments["grid"].setdefault(target.sweep_key, target.sweep_values)
    published_methods = []
    for method in (*target.methods, *target.main_methods):
        if method not in published_methods:
            published_methods.append(method)
    defaults = {"benchmark": target.benchmarks, "backbone": target.backbones, "protocol": "paper"}
    methods = published_methods + to_list(user_arguments.get("method", []))
    request = make_request(defaults | user_arguments | {"method": methods})
    if set(request.benchmark) & set(target.benchmarks):
        request = _add_method_settings(request, target, len(published_methods))

    plan = []
    for order_request in _add_task_order_grid(request, target):
        plan += make_plan(order_request)
    if target.methods:
        user_methods = [parse_method(variant.name).name for variant in request.method[len(published_methods) :]]
        plan = _filter_by_backbone(plan, request.backbone, exempt=[*target.methods, *user_methods])
    return request, deduplicate_runs(plan)


def _add_method_settings(request: Request, target: ReproductionTarget, published_count: int) -> Request:
    """Gives the first `published_count` methods their `method_settings`, except for keys in `set` or `grid`."""
    user_keys = {*request.set, *request.grid}
    variants = []
    for variant in request.method[:published_count]:
        settings = target.method_settings.get(variant.name, {})
        variants.append(replace(variant, set={key: value for key, value in settings.items() if key not in user_keys}))
    return replace(request, method=variants + request.method[published_count:])


def _filter_by_backbone(plan: list[RunConfig], backbones: list[str], exempt: list[MethodChoice]) -> list[RunConfig]:
    """Drops the runs on non-main backbones, except for the methods in `exempt`."""
    non_main_backbones = set(backbones).difference(paper.select_main_backbones(backbones))
    return [run for run in plan if run.backbone.name not in non_main_backbones or run.method.name in exempt]


def _add_task_order_grid(request: Request, target: ReproductionTarget) -> list[Request]:
    """Returns a request for each benchmark with a grid of its orders, unless the user has chosen the tasks."""
    has_orders = bool(target.orders) or target.get_tasks is not None
    if not has_orders or "tasks" in request.grid or "tasks" in request.set:
        return [request]
    return [
        replace(request, benchmark=[benchmark], grid=request.grid | {"tasks": _get_task_orders(benchmark, target)})
        for benchmark in request.benchmark
    ]


def _get_task_orders(benchmark: str, target: ReproductionTarget) -> list[Any]:
    """Returns the values of the setting `tasks`: None for the default order, and then the target's other orders."""
    if target.get_tasks is not None:
        return [target.get_tasks(benchmark)]
    declarations = find_source("benchmark", benchmark).declarations
    if declarations.orders:
        return [None, *(name for name in target.orders if name in declarations.orders)]
    tasks = list(declarations.tasks)
    if not tasks:
        raise UserError(
            f"There are no published task orders for {benchmark}. Pass orders, as in --grid 'tasks=a b,b a', or use "
            "the default order with --set tasks=none."
        )
    reordered = [resolve_task_order(tasks, [name]) for name in target.orders]
    return [None, *(order for order in reordered if order != tasks)]
