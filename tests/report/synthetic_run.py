"""Synthetic results of any shape, with the ground truth of every cell."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from dgcytof.core.samples import Channel

MARKUP_NAME = "</script><b>"
STATUSES = ["known", "calibrated", "novel", "ungated", "unassigned", "withheld", "removed"]


def build_synthetic_run(
    directory, populations=4, samples=6, novel=2, cells=6000, markers=8, kept=2000, columns=0
):
    """The first population, sample, marker and condition are named MARKUP_NAME. `truth` lists all the cells.

    novel_1 is in every sample, and novel_2 in the last alone. Up to `kept` cells of each kind are sampled.
    """
    rng = np.random.default_rng(0)
    names = [MARKUP_NAME, *(f"Population {index}" for index in range(1, populations))]
    sample_names = np.array([MARKUP_NAME, *(f"donor {index}" for index in range(1, samples))])
    marker_names = [MARKUP_NAME, *(f"CD{index}" for index in range(1, markers))]
    clusters = [*(f"novel_{index + 1}" for index in range(novel)), *["ungated_1"] * bool(novel)]

    groups = np.array([*names, *clusters, "ungated", "unassigned"])
    weights = np.r_[np.geomspace(1, 0.05, populations), np.full(len(groups) - populations, 0.03)]
    code = rng.choice(len(groups), cells, p=weights / weights.sum())
    group, known = groups[code], code < populations
    is_novel, is_ungated = np.char.startswith(group, "novel"), np.char.startswith(group, "ungated")
    calibrated = known & (rng.random(cells) < 0.1)
    status = np.select(
        [calibrated, known, is_novel, is_ungated], ["calibrated", "known", "novel", "ungated"], "unassigned"
    )
    centres = rng.uniform(0, 5, (len(groups), markers))
    values = centres[code] + rng.normal(0, 0.4, (cells, markers)) * (1 + 3 * calibrated[:, None])
    values = (values + calibrated[:, None]).astype(np.float32)
    truth = pd.DataFrame(values, columns=marker_names).assign(
        sample=sample_names[np.where(group == "novel_2", samples - 1, rng.integers(samples, size=cells))],
        population=np.where(known | is_novel, group, None),
        cluster=np.where(np.isin(group, clusters), group, None),
        status=status,
        group=group,
    )
    strata = truth.groupby(["group", "status"])
    sampled = truth.assign(weight=np.maximum(strata["status"].transform("size") / kept, 1))

    def count_by_sample(column, levels):
        return (
            pd.crosstab(truth["sample"], truth[column])
            .reindex(sample_names, columns=levels)
            .fillna(0)
            .astype(int)
        )

    def count_in_long_format(column, levels):
        return (
            count_by_sample(column, levels)
            .rename_axis(index="sample", columns=column)
            .stack()
            .rename("cells")
            .reset_index()
        )

    sheet = {
        "condition": [(MARKUP_NAME, "stimulated")[index % 2] for index in range(samples)],
        "day": [f"day {8 + index % 3}" for index in range(samples)],
    } | {
        f"note {column}": [f"remark {column} on sample {row}" for row in range(samples)]
        for column in range(columns)
    }
    table = count_by_sample("status", STATUSES).rename_axis(index="sample", columns=None).reset_index()
    table = table.assign(
        events=table[STATUSES].sum(axis=1), batch=[f"b{2 * i // samples}" for i in range(samples)]
    )
    return SimpleNamespace(
        truth=truth,
        directory=directory,
        correction=lambda sample: None,
        parents={},
        run={"run_id": "0123", "format_version": 2, "settings": {"seed": 0, "discovery": {"enabled": True}}},
        model=SimpleNamespace(
            populations=tuple(names),
            markers=tuple(Channel(name, name, name) for name in marker_names),
            reference=SimpleNamespace(values=values[known], label=code[known]),
            summary={},
            parents={},
            parent_gates=(),
            enclosing_gates=(),
            spillover_overrides={},
            settings={"method": {"name": "default"}},
        ),
        marker_columns=tuple(marker_names),
        sheet_columns=tuple(sheet),
        samples=table.assign(corrected=False, correction=None, suspect_markers=None, error=None, **sheet),
        frequencies=count_in_long_format("population", [*names, *clusters[:novel]]),
        cluster_counts=count_in_long_format("cluster", clusters),
        clusters=pd.DataFrame({"cluster": pd.Series(clusters, dtype=str)}).assign(
            status=[name.split("_")[0] for name in clusters],
            nearest=MARKUP_NAME,
            description=f"like {MARKUP_NAME}, but CD1 high",
            markers=f"CD1;{MARKUP_NAME}",
        ),
        sampled_cells=sampled[strata.cumcount() < kept],
    )
