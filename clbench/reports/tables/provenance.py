"""The table that lists the origin of each row of a report."""

from collections.abc import Sequence

from clbench.reports.analysis.comparison_groups import ComparisonGroup, get_seed_groups
from clbench.reports.analysis.seed_groups import SeedGroup
from clbench.reports.tables.table import NOT_APPLICABLE, Table
from clbench.results.runs import FINGERPRINT_COLUMNS, format_assignments, format_setting_value

PROVENANCE_FIELDS = ("head", "split", "dropped_rows", "skipped_images", "precision", "hardware", "version", "source")
FINGERPRINT_LENGTH = 8


def build_provenance_table(groups: Sequence[ComparisonGroup]) -> Table:
    """Returns one row per seed group. Empty columns are omitted."""
    texts = {seed_group: _format_cells(seed_group) for seed_group in get_seed_groups(groups)}
    columns = list(dict.fromkeys(column for row in texts.values() for column in row))
    columns = [column for column in columns if any(row[column] for row in texts.values())]
    table = Table("Provenance", ["results", "method"], columns)
    for group in groups:
        for index, seed_group in enumerate(group.seed_groups):
            cells = [texts[seed_group][column] or NOT_APPLICABLE for column in columns]
            table.add_row([group.title, seed_group.title], cells, rule_above=index == 0)

    records = [run.record for seed_group in texts for run in seed_group.finished_runs if run.record]
    for record in records:
        table.add_note(", ".join(f"{name} {version}" for name, version in record.versions.items()))
    return table


def _format_cells(seed_group: SeedGroup) -> dict[tuple[str, str], str]:
    """Returns the text of each cell, keyed by the column's (heading, title)."""
    dates = {run.record.finished_at[:10] for run in seed_group.finished_runs if run.record and run.record.finished_at}
    texts = {
        ("", "seeds"): " ".join(str(run["seed"]) for run in seed_group.finished_runs if run["seed"] is not None),
        ("", "finished"): "; ".join(sorted(dates)),
        ("", "changed settings"): " ".join(format_assignments(seed_group.all_runs[0].changed_settings)),
    }
    for field_name in PROVENANCE_FIELDS:
        texts["", field_name.replace("_", " ")] = "; ".join(_get_unique_values(seed_group, field_name))
    for field_name in FINGERPRINT_COLUMNS:
        prefixes = [digest[:FINGERPRINT_LENGTH] for digest in _get_unique_values(seed_group, field_name)]
        texts["fingerprints", field_name.removesuffix("_fingerprint")] = "; ".join(prefixes)
    return texts


def _get_unique_values(seed_group: SeedGroup, field_name: str) -> list[str]:
    return list(dict.fromkeys(format_setting_value(run[field_name]) for run in seed_group.all_runs if run[field_name]))
