"""Reproduce the DGCyTOF paper: `python -m benchmarks.paper --out DIR` writes DIR/paper.md and its figures.

Finished parts are kept under DIR/parts, so a stopped run resumes.
"""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.paper import annotation, classification, clustering, flowsom_comparison, published
from benchmarks.paper.study import Study, read_public_set
from dgcytof.backends import select_backend
from dgcytof.core.errors import DgcytofError

PARTS: dict[str, tuple[str, Callable[[Study], list[str]]]] = {
    "table3": ("Table 3: labelling the held-out half", classification.build_table3),
    "figure3": ("Figure 3: confusion and ROC", classification.build_figure3),
    "tables45": ("Tables 4 and 5, Figure 4: reduction and clustering", clustering.build_tables45),
    "flowsom": ("UMAP + HDBSCAN beside FlowSOM", flowsom_comparison.compare_clusterings),
    "hidden": ("Hidden populations, beside FlowSOM", flowsom_comparison.compare_discovery),
    "table6": ("Table 6: homology before and after calibration", annotation.build_table6),
    "figure2": ("Figure 2: clusters among the cells that are left", annotation.build_figure2),
}


def build_parser() -> argparse.ArgumentParser:
    data = Path(os.environ.get("DGCYTOF_DATA", "../shared/data")) / "labelled"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="dgcytof settings for every model, as key=value")
    parser.add_argument("--out", type=Path, default=Path("build/paper"))
    parser.add_argument("--cytof1", type=Path, default=data / "levine13.parquet", help="or Levine_13dim.fcs")
    parser.add_argument("--cytof2", type=Path, default=data / "levine32.parquet", help="or Levine_32dim.fcs")
    parser.add_argument(
        "--sets", nargs="+", choices=list(published.GATED_CELLS), default=list(published.GATED_CELLS)
    )
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--cells", type=int, default=10_000, help="cells for Tables 4 and 5")
    parser.add_argument("--threads", type=int, default=1, help="for every library alike")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    import numba
    import torch

    options = build_parser().parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    backend = select_backend(options.device, thread_count=options.threads)
    numba.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    blocks = [
        "# The DGCyTOF paper, measured anew",
        f"Published figures are in brackets. Seed {options.seed}, {backend.name}, threads: {options.threads}",
    ]
    for name in options.sets:
        path = getattr(options, name.lower())
        study = Study(
            name,
            read_public_set(path),
            backend,
            options.out,
            options.seed,
            options.cells,
            tuple(options.overrides),
        )
        gated, full = len(study.gated), published.GATED_CELLS[name]
        extent = "the full set" if gated == full else f"not the full set, which has {full:,} gated cells"
        blocks += [
            f"## {name}",
            f"{path.name}: {gated:,} gated and {len(study.ungated):,} ungated cells, {extent}.",
        ]
        for part in options.parts:
            title, measure = PARTS[part]
            with threadpool_limits(options.threads):
                blocks += [f"### {title}", *measure(study)]
    text = "\n\n".join(blocks) + "\n"
    (options.out / "paper.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    try:
        main()
    except DgcytofError as error:
        raise SystemExit(str(error)) from None
