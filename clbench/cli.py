"""The command line. Each command passes its options to a function of `api`, or to `testing.check_plugin`."""

import json
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from rich.table import Column, Table

from clbench import api
from clbench.errors import RunError, UserError
from clbench.execution.preloading import preload_libraries
from clbench.execution.server import mark_command_process
from clbench.utils.console import stdout_console

#: `add_argument` keywords for an option that takes several values and may be repeated.
MULTI_VALUE: dict[str, Any] = {"nargs": "+", "action": "extend"}
DATA_HELP = "directory with the annotations and images"
TARGETS = ("table1", "table2", "table3", "table4", "table5", "table6", "all", "alpha", "wild", "order", "mtil")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Returns the exit status: 0, 1 for a failure, 2 for invalid input, or 130 if interrupted."""
    arguments = _convert_key_value_arguments(vars(_build_parser().parse_args(argv)))
    command = arguments.pop("command")
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if command in (api.demo, api.run, api.tune, api.reproduce, api.speed, api.export, _run_doctor, _check_plugin):
            preload_libraries()
        with mark_command_process():
            command(**arguments)
    except (UserError, RunError, OSError) as error:
        print(f"clbench: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("clbench: stopped. Repeat the command to continue.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _convert_key_value_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Converts the (key, value) pairs of `set`, `grid` and `slurm` to dicts."""
    if "set" in arguments:
        arguments["set"] = dict(arguments["set"] or [])
    if "grid" in arguments:
        arguments["grid"] = {key: values.split(",") for key, values in arguments["grid"] or []}
    if arguments.get("slurm") is not None:
        arguments["slurm"] = dict(arguments["slurm"])
    return arguments


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="clbench", description="Continual-learning benchmarks for vision-language models.")
    parser.add_argument("--version", action="version", version=version("clbench"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_training_commands(commands)
    _add_result_commands(commands)
    _add_checking_commands(commands)
    _add_data_commands(commands)
    _add_command(commands, "list", _print_plugins, "list the methods, backbones and benchmarks")
    return parser


def _add_command(commands: Any, name: str, command: Callable[..., Any], summary: str) -> ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=command)
    return parser


def _add_training_commands(commands: Any) -> None:
    demo = _add_command(commands, "demo", api.demo, "run the paper's 14 methods on synthetic scenes, with no download")
    demo.add_argument("--out", metavar="DIR", default=api.DEMO_OUTPUT_DIRECTORY, help="output directory (%(default)s)")

    run = _add_command(commands, "run", api.run, "run each benchmark with each backbone, method, seed and grid point")
    _add_run_options(run, "required; see 'clbench list'", "required", "fair")
    run.add_argument("--dry-run", action="store_true", help="only write plan.csv; needs no data")

    tune = _add_command(commands, "tune", api.tune, "search hyperparameters on validation data, then test and report")
    _add_run_options(tune, "required; see 'clbench list'", "required", "fair")
    tune.add_argument("--trials", metavar="N", type=int, default=api.DEFAULT_TRIALS, help="per method (%(default)s)")
    tune.add_argument("--metric", metavar="M", default="faa", help="the column of runs.csv to optimize (%(default)s)")

    reproduce = _add_command(commands, "reproduce", api.reproduce, "plan, run and report a published table or ablation")
    reproduce.add_argument("target", choices=TARGETS)
    _add_run_options(reproduce, "default: the paper's", "in addition to the paper's", "paper")
    reproduce.add_argument("--dry-run", action="store_true", help="only write plan.csv; needs no data")


def _add_result_commands(commands: Any) -> None:
    report = _add_command(commands, "report", api.report, "compare runs in tables, figures and report.html")
    report.add_argument("inputs", nargs="+", metavar="DIR_OR_CSV", help="output directories, runs.csv or accuracy.csv")
    report.add_argument("--out", metavar="DIR", required=True, help="output directory for the report")
    report.add_argument("--baseline", metavar="M", help="test each method's difference from this method")
    report.add_argument("--ours", metavar="M", help="the method that replaces ZAF in the paper's tables")
    report.add_argument("--by", **MULTI_VALUE, metavar="KEY", help="a swept setting to tabulate and plot")
    report.add_argument("--metrics", **MULTI_VALUE, metavar="COLUMN", help="of runs.csv; default: faa caa ffm learned")

    status = _add_command(commands, "status", _print_status, "show which runs are done, running and failed")
    status.add_argument("output_directory", metavar="DIR", help="the --out of the runs")

    inspect = _add_command(commands, "inspect", api.inspect, "show the examples that a run forgot")
    inspect.add_argument("run_directory", metavar="RUN_DIR", help="the directory of one run")
    inspect.add_argument("--out", metavar="DIR", required=True, help="directory for forgotten.csv and inspect.html")
    inspect.add_argument("--data", metavar="DIR", help="directory with the images")
    inspect.add_argument("--trust-code", action="store_true", help="execute the run's user-defined benchmark")

    export = _add_command(commands, "export", api.export, "write a run's final model for transformers and peft")
    export.add_argument("run_directory", metavar="RUN_DIR", help="the directory of one run")
    export.add_argument("--out", metavar="DIR", required=True, help="a new directory for the model")
    export.add_argument("--task", metavar="T", help="the task whose model to export, for the method 'independent'")
    export.add_argument("--after-task", metavar="K", type=int, help="the model after K tasks, with keep_weights=all")
    export.add_argument("--trust-code", action="store_true", help="execute the user code that the run uses")

    metrics = _add_command(commands, "metrics", _print_metrics, "print FAA, CAA and FFM of an accuracy matrix, as CSV")
    metrics.add_argument("matrix_file", metavar="MATRIX_FILE", help="a table of accuracies")
    metrics.add_argument(
        "--rows",
        choices=["after-task", "task"],
        help="each row holds the accuracies after learning one task, or on one task; default: as the labels state",
    )
    metrics.add_argument("--all", action="store_true", help="print every metric that the matrix gives")


def _add_checking_commands(commands: Any) -> None:
    speed = _add_command(commands, "speed", api.speed, "time training steps against a plain implementation")
    speed.add_argument("--out", metavar="DIR", required=True, help="directory for speed.csv and projection.csv")
    speed.add_argument("--benchmark", choices=["mtil"], help="measure classification with CLIP; default: triplets")
    speed.add_argument("--backbone", metavar="K", help="default: random weights at the published size")
    speed.add_argument("--method", **MULTI_VALUE, metavar="M", help="default: eval, and the published methods")
    speed.add_argument("--implementation", **MULTI_VALUE, choices=["clbench", "plain"], help="default: both")
    speed.add_argument("--task", metavar="N", type=int, help="the number of the task to measure; default: 4")
    speed.add_argument("--tokens", metavar="N", type=int, help="caption length; default: 8, or 12 for mtil")
    speed.add_argument("--rounds", metavar="N", type=int, help="timing repetitions; default: 3")
    speed.add_argument("--flops-only", action="store_true", help="only count FLOPs and memory, without timing")
    _add_key_value_option(speed, "--set", "override a setting: batch_size=8")

    doctor = _add_command(commands, "doctor", _run_doctor, "check this machine, and suggest fixes")
    doctor.add_argument("--device", metavar="D", help="default: a GPU if available")
    doctor.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")

    check = _add_command(commands, "check-plugin", _check_plugin, "test a plugin's effect, determinism and resume")
    check.add_argument("plugin", metavar="PLUGIN", help="one part of a method, such as my_file.py:MyPlugin")
    check.add_argument("--learner", metavar="L", default="lora", help="the learner to add it to (%(default)s)")
    check.add_argument("--backbone", metavar="K", default="tiny", help="default: %(default)s")
    check.add_argument("--benchmark", metavar="B", default="scenes", help="default: %(default)s")
    check.add_argument("--data", metavar="DIR", help=DATA_HELP)
    _add_key_value_option(check, "--set", "override a setting: MyPlugin.weight=2")


def _add_data_commands(commands: Any) -> None:
    data = commands.add_parser("data", help="fetch or check data").add_subparsers(required=True, metavar="COMMAND")
    fetch = _add_command(data, "fetch", _fetch_data, "download annotations, images and backbones")
    fetch.add_argument("--data", metavar="DIR", required=True, help="directory for the annotations and images")
    fetch.add_argument("--benchmark", **MULTI_VALUE, metavar="B", help="default without --backbone: the paper's")
    fetch.add_argument("--backbone", **MULTI_VALUE, metavar="K", help="default without --benchmark: the paper's")
    fetch.add_argument("--visual-genome", **MULTI_VALUE, metavar="PATH", help="local directories or archives")
    fetch.add_argument("--mirror", metavar="URL", help="download from this server instead of the original hosts")
    fetch.add_argument("--json", dest="as_json", action="store_true", help="print a JSON list")

    check = _add_command(data, "check", _check_data, "audit task files, images and wild data")
    check.add_argument("--data", metavar="DIR", help=DATA_HELP)
    check.add_argument("--benchmark", **MULTI_VALUE, metavar="B", help="default: every task file that is present")
    check.add_argument("--backbone", **MULTI_VALUE, metavar="K", help="also check that these backbones load")
    check.add_argument("--wild", metavar="PATH", help="a wild table or image directory to check")
    check.add_argument("--set", dest="wild", metavar="wild.source=PATH", type=_parse_wild_source, help="like --wild")
    check.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object, with full lists")


def _add_run_options(parser: ArgumentParser, choice_help: str, method_help: str, protocol: str) -> None:
    parser.add_argument("--benchmark", **MULTI_VALUE, metavar="B", help=choice_help)
    parser.add_argument("--backbone", **MULTI_VALUE, metavar="K", help=choice_help)
    parser.add_argument("--method", **MULTI_VALUE, metavar="M", help=f"{method_help}; parts join with +: lora+antidote")
    parser.add_argument("--out", metavar="DIR", help="required; output directory, which may hold earlier runs")
    parser.add_argument("--seeds", **MULTI_VALUE, metavar="N", type=int, help="default: 0")
    parser.add_argument("--protocol", choices=["fair", "paper"], help=f"default: {protocol}")
    parser.add_argument("--data", metavar="DIR", help=DATA_HELP)
    _add_key_value_option(parser, "--set", "override a setting: epochs=2")
    _add_key_value_option(parser, "--grid", "sweep a setting: lr=1e-3,1e-2", metavar="KEY=V1,V2")
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these options")
    parser.add_argument("--jobs", metavar="N", type=int, help="parallel runs on this machine, at most one per GPU")
    _add_key_value_option(parser, "--slurm", "submit to Slurm, with these sbatch options", nargs="*")


def _add_key_value_option(
    parser: ArgumentParser, flag: str, help: str, metavar: str = "KEY=VALUE", nargs: str = "+"
) -> None:
    parser.add_argument(flag, nargs=nargs, action="extend", metavar=metavar, type=_parse_key_value, help=help)


def _parse_key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals and value):
        raise ArgumentTypeError(f"'{text}' is not of the form KEY=VALUE")
    return key, value


def _parse_wild_source(text: str) -> str:
    key, value = _parse_key_value(text)
    if key != "wild.source":
        raise ArgumentTypeError(f"data check accepts only the setting wild.source, got '{key}'")
    return value


def _check_plugin(plugin: str, **arguments: Any) -> None:
    from clbench.testing import check_plugin

    try:
        check_plugin(plugin, **arguments)
    except AssertionError as error:
        raise RunError(str(error)) from None
    print(f"{plugin} affects training, leaves frozen weights unchanged, is deterministic and resumes exactly.")


def _run_doctor(as_json: bool, device: str | None) -> None:
    from clbench.tools.doctor import format_diagnosis

    diagnosis = api.doctor(device)
    print(json.dumps(diagnosis, indent=1) if as_json else format_diagnosis(diagnosis))
    if diagnosis["faults"]:
        raise RunError("This machine is not ready. Fix the errors listed above.")


def _print_metrics(**arguments: Any) -> None:
    api.metrics(**arguments).to_csv(sys.stdout, index=False, lineterminator="\n")


def _print_status(output_directory: str) -> None:
    from clbench.reports.tables.rendering import print_table
    from clbench.reports.tables.status import build_status_table

    print_table(build_status_table(api.status(output_directory)))


def _fetch_data(as_json: bool, **arguments: Any) -> None:
    items = api.fetch_data(**arguments)
    if as_json:
        print(items.to_json(orient="records", indent=1))
    else:
        print(items.to_string(index=False))


def _check_data(as_json: bool, **arguments: Any) -> None:
    from clbench.reports.tables.rendering import print_table
    from clbench.tools.audit import build_audit_tables

    audit = api.check_data(**arguments)
    if as_json:
        print(json.dumps(audit, indent=1))
    else:
        for table in build_audit_tables(audit):
            print_table(table)


def _print_plugins() -> None:
    for kind, plugins in api.list_plugins().groupby("kind", sort=False):
        table = Table(Column(f"{kind}s", no_wrap=True, min_width=17), "", box=None)
        for plugin in plugins.itertuples():
            parts = f" ({plugin.combines})" if plugin.combines else ""
            table.add_row(plugin.name, plugin.description + parts)
        stdout_console.print(table, "")
