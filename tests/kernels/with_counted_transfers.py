"""Run by test_without_a_gpu.py: what crosses between host and device in a whole annotate run."""

import numpy as np
import pytest
import stand_in_gpu
from small_study import MARKERS, annotate_cohort, draw_counts, train_model, write_fcs

from dgcytof.backends import select_backend
from dgcytof.core.cells import LABEL_BYTES
from dgcytof.stages import cohort_summary

FILE_COUNT, CELLS_PER_FILE, POOL_SIZE, CELLS_PER_GROUP = 8, 300, 100, 10


@pytest.mark.parametrize("method", ["default", "paper"])
def test_each_event_goes_up_once_and_only_labels_and_bounded_samples_come_back(tmp_path, monkeypatch, method):
    monkeypatch.setattr(cohort_summary, "CELLS_PER_GROUP", CELLS_PER_GROUP)
    counts = draw_counts(FILE_COUNT * CELLS_PER_FILE, 1)[0]
    paths = [
        write_fcs(tmp_path / f"{index}.fcs", part, MARKERS)
        for index, part in enumerate(np.split(counts, FILE_COUNT))
    ]
    model = train_model(method)
    select_backend("cuda")  # Its first call runs the checks against the CPU.
    uploads, downloads = stand_in_gpu.uploads, stand_in_gpu.downloads
    uploads.clear(), downloads.clear()
    results, cells = annotate_cohort(paths, model, tmp_path / "out", "cuda", f"discovery.pool={POOL_SIZE}")
    assert len(results.clusters) and cells["cluster"].notna().mean() > 0.1

    assert b"".join(array.tobytes() for array in uploads if array.dtype == np.uint8) == counts.tobytes()
    assert count_marker_rows(uploads) < 2 * POOL_SIZE  # The model, and the clusters' prototypes.
    assert len(counts) * LABEL_BYTES in [
        array.nbytes for array in downloads
    ]  # One batch spans all the files.
    # A sample is taken in each pass: after labelling, calibration and discovery.
    assert count_marker_rows(downloads) < 3 * POOL_SIZE + 20 * CELLS_PER_GROUP < len(counts) / 4


def count_marker_rows(arrays):
    return sum(
        len(array) for array in arrays if array.dtype.kind == "f" and array.shape[1:] == (len(MARKERS),)
    )
