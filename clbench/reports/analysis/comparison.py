"""Computes each seed group's means, confidence intervals and differences from a baseline."""

import math
from typing import Any

import numpy as np
import pandas as pd

from clbench.errors import UserError, format_truncated_list, make_unknown_name_error
from clbench.reports.analysis.baselines import match_baselines
from clbench.reports.analysis.bootstrap import BootstrapMetrics, compute_bootstrap_mean
from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.analysis.statistics import (
    apply_holm_correction,
    compute_bootstrap_interval,
    compute_std,
    compute_t_interval,
    compute_welch_interval,
)
from clbench.results.metrics import ALL_METRICS, POOLED_METRICS, PRIMARY_METRICS, TESTED_METRICS
from clbench.results.runs import SETUP_COLUMNS, Run, get_measurement_columns

#: The values of the column `covers`: the source of variance that an interval accounts for.
OVER_SEEDS = "seeds"
OVER_IMAGES = "test images"
#: The families of tests. Holm's correction is applied per family and per value of `covers`.
MAIN_FAMILY = "faa caa ffm"
SECONDARY_FAMILY = "further metrics"
POOLED_FAMILY = "pooled metrics"
_TEST_COLUMNS = ("metric", "covers", "test", "seeds", "difference", "low", "high", "p")


def summarize_groups(groups: list[ComparisonGroup], resamples: BootstrapMetrics) -> pd.DataFrame:
    """Returns `summary.csv`: one row per seed group, with each metric's mean, standard deviation and two intervals."""
    measurement_columns = get_measurement_columns(
        [run for seed_group in get_seed_groups(groups) for run in seed_group.finished_runs]
    )
    rows = []
    for group in groups:
        for seed_group in group.seed_groups:
            row = _get_identifying_columns(group, seed_group) | {"seeds": len(seed_group.finished_runs)}
            for metric in ALL_METRICS:
                row |= _compute_estimates(seed_group, metric, resamples)
            row["train_seconds"] = seed_group.compute_mean("train_seconds") if seed_group.hardware else math.nan
            for name in measurement_columns:
                row |= {name: seed_group.compute_mean(name), f"{name}_sd": compute_std(seed_group.get_values(name))}
            rows.append(row)
    return pd.DataFrame(rows)


def compare_with_baseline(groups: list[ComparisonGroup], baseline: str, resamples: BootstrapMetrics) -> pd.DataFrame:
    """Returns `comparisons.csv`: one row per seed group, metric and kind of interval.

    `baseline` is a seed group's name or a method. Each family of tests is corrected over the whole report.
    """
    validate_method_name(groups, baseline, "--baseline")
    rows = []
    for group in groups:
        for seed_group, baseline_group in match_baselines(group, baseline).items():
            columns = _get_identifying_columns(group, seed_group) | {"baseline": baseline_group.name}
            if not baseline_group.has_provenance:
                columns["comparability"] = "comparability unknown"
            rows += [columns | difference for difference in _compute_differences(seed_group, baseline_group, resamples)]
    if not rows:
        raise _build_no_comparison_error(groups, baseline)

    table = pd.DataFrame(rows)
    table["p_corrected"] = math.nan
    table["family"] = np.where(table["metric"].isin(PRIMARY_METRICS), MAIN_FAMILY, SECONDARY_FAMILY)
    table.loc[table["metric"].isin(POOLED_METRICS), "family"] = POOLED_FAMILY
    for _, family in table.groupby(["covers", "family"]):
        table.loc[family.index, "p_corrected"] = apply_holm_correction(family["p"].to_numpy())
    return table


def validate_method_name(groups: list[ComparisonGroup], name: str, option: str) -> None:
    """Raises if `name`, the value of the command-line `option`, is neither a seed group's name nor its method."""
    names = {alias for seed_group in get_seed_groups(groups) for alias in (seed_group.name, seed_group["method"])}
    if name not in names:
        raise make_unknown_name_error(option, name, names)


def _get_identifying_columns(group: ComparisonGroup, seed_group: SeedGroup) -> dict[str, Any]:
    return {
        "group": group.title,
        **{key: seed_group[key] for key in SETUP_COLUMNS},
        "method": seed_group["method"],
        "name": seed_group.name,
        "comparability": "same data and protocol" if seed_group.has_provenance else "comparability unknown",
        "stores_data": bool(seed_group["stores_data"]),
    }


def _compute_estimates(seed_group: SeedGroup, metric: str, resamples: BootstrapMetrics) -> dict[str, float]:
    values = seed_group.get_values(metric)
    over_seeds = compute_t_interval(values)
    resampled = compute_bootstrap_mean(seed_group.finished_runs, metric, resamples)
    over_images = compute_bootstrap_interval(over_seeds.value, resampled)
    return {
        metric: over_seeds.value,
        f"{metric}_sd": compute_std(values),
        f"{metric}_seeds_low": over_seeds.low,
        f"{metric}_seeds_high": over_seeds.high,
        f"{metric}_images_low": over_images.low,
        f"{metric}_images_high": over_images.high,
    }


def _compute_differences(
    seed_group: SeedGroup, baseline_group: SeedGroup, resamples: BootstrapMetrics
) -> list[dict[str, Any]]:
    """Tests `seed_group` minus `baseline_group` in each metric that both have, over seeds and over test images."""
    method_runs, baseline_runs, is_paired = _pair_runs(seed_group, baseline_group)
    seed_count = min(len(method_runs), len(baseline_runs))
    rows = []
    for metric in TESTED_METRICS:
        method_values = np.array([run.get_number(metric) for run in method_runs])
        baseline_values = np.array([run.get_number(metric) for run in baseline_runs])
        if is_paired:
            test, estimate = "paired t", compute_t_interval(method_values - baseline_values)
        else:
            test, estimate = "Welch's t", compute_welch_interval(method_values, baseline_values)
        if math.isnan(estimate.value):
            continue
        rows.append((metric, OVER_SEEDS, test, seed_count, *estimate))

        method_resamples = compute_bootstrap_mean(method_runs, metric, resamples)
        baseline_resamples = compute_bootstrap_mean(baseline_runs, metric, resamples)
        if len(method_resamples) and len(baseline_resamples):
            estimate = compute_bootstrap_interval(estimate.value, method_resamples - baseline_resamples)
            rows.append((metric, OVER_IMAGES, "paired bootstrap", seed_count, *estimate))
    return [dict(zip(_TEST_COLUMNS, row, strict=True)) for row in rows]


def _pair_runs(seed_group: SeedGroup, baseline_group: SeedGroup) -> tuple[list[Run], list[Run], bool]:
    """Returns the runs to compare from both seed groups, and whether they are paired by seed."""
    common_seeds = {run["seed"] for run in seed_group.finished_runs} & {
        run["seed"] for run in baseline_group.finished_runs
    }
    common_seeds.discard(None)
    has_enough_pairs = len(common_seeds) >= min(
        2, max(len(seed_group.finished_runs), len(baseline_group.finished_runs))
    )
    # Equal seeds from different tools do not give equal random streams.
    if seed_group["source"] != baseline_group["source"] or not has_enough_pairs:
        return seed_group.finished_runs, baseline_group.finished_runs, False
    method_runs = [run for run in seed_group.finished_runs if run["seed"] in common_seeds]
    baseline_runs = [run for run in baseline_group.finished_runs if run["seed"] in common_seeds]
    return method_runs, baseline_runs, True


def _build_no_comparison_error(groups: list[ComparisonGroup], baseline: str) -> UserError:
    message = (
        f"No other run shares the data, protocol and settings of --baseline '{baseline}', so there is nothing to "
        "compare. Pass the name of a row of the summary, or omit --baseline."
    )
    imported = [group.description for group in groups if not group["data_fingerprint"]]
    keys = {key for description in imported for key in description}
    differing_keys = sorted(key for key in keys if len({group.description.get(key) for group in groups}) > 1)
    if differing_keys:
        message += (
            f" The imported runs differ from others in {format_truncated_list(differing_keys)}. If such a column "
            "does not describe the data, remove it, or prefix it with its method, as in lora.rank."
        )
    return UserError(message)
