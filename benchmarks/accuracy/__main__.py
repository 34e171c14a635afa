"""Accuracy and discovery on public gated data, with default settings.

Whole samples are held out:
  donors          the final population beside LightGBM, on seven splits
  further_donors  the same on seven further splits
  hidden_donors   each population in turn is left out of the reference of the first seven
  training        the time of the `train` command on all cores, one split at a time
The cells of one sample are split in half:
  classify        best_match beside other classifiers
  hide            each population in turn is left out of the reference, and also made rare in the cohort
  blank           each population in turn is left ungated in the reference
  inflate         each population in turn is made 10 times as common
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from benchmarks.accuracy import discovery, donors, single_sample
from benchmarks.common.datasets import FURTHER_SPLITS, MAIN_SPLITS
from benchmarks.common.trials import run_benchmark

PARTS = {
    "donors": partial(donors.measure_splits, "donors", MAIN_SPLITS),
    "further_donors": partial(donors.measure_splits, "further_donors", FURTHER_SPLITS),
    "hidden_donors": discovery.measure_hidden_in_donors,
    "training": donors.measure_training_time,
    "classify": single_sample.measure_classification,
    "hide": discovery.measure_hidden_in_one_sample,
    "blank": discovery.measure_ungated,
    "inflate": single_sample.measure_inflation,
}


def main(arguments: Sequence[str] | None = None) -> None:
    run_benchmark("accuracy", __doc__, PARTS, arguments)


if __name__ == "__main__":
    main()
