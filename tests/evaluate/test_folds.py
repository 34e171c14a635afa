"""How a reference is split."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dgcytof.core.cells import NONE
from dgcytof.core.samples import Reference
from dgcytof.stages.folds import find_untrained_populations, select_cells, split_reference


def build_reference(label, sample):
    label, sample = np.array(label, np.int16), np.array(sample, np.int32)
    names, samples = tuple("abcdef"[: label.max() + 1]), tuple(map(str, range(sample.max() + 1)))
    return Reference(np.arange(len(label), dtype=np.float32)[:, None], label, sample, (), names, samples, 5.0)


cells = st.lists(st.tuples(st.integers(NONE, 3), st.integers(0, 6)), max_size=60).map(
    lambda pairs: build_reference(*zip((0, 0), (1, 0), *pairs, strict=True))
)


@given(cells, st.integers(2, 5), st.booleans())
def test_every_fold_tests_gated_cells_and_is_whole_samples_or_stratified(reference, folds, whole):
    split = split_reference(reference, folds, 0, whole_samples=whole)
    assert set(split.fold[reference.label != NONE]) == set(split.fold) == set(range(split.fold_count))
    if split.unit != "cell":
        assert all(len(set(split.fold[reference.sample == sample])) == 1 for sample in reference.sample)
    else:
        for label in reference.label:
            assert np.ptp(np.bincount(split.fold[reference.label == label], minlength=split.fold_count)) <= 1


def test_the_two_samples_of_a_rare_population_go_to_different_folds():
    reference = build_reference([0] * 8 + [1] * 2, [*range(8), 0, 4])
    split = split_reference(reference, 4, 0)
    assert split.unit != "cell"
    assert not find_untrained_populations(reference, split.fold).any()


def test_samples_that_share_no_population_are_split_by_cell():
    split = split_reference(build_reference([0] * 4 + [1] * 4, [0] * 4 + [1] * 4), 4, 0)
    assert split.unit == "cell"
    assert "do not share" in split.description


def test_a_subset_renumbers_the_populations_that_it_keeps():
    part, kept = select_cells(build_reference([0, 1, 2, NONE], [0] * 4), np.array([0, 2, 3]))
    assert (part.populations, list(part.label), list(kept)) == (("a", "c"), [0, 1, NONE], [0, 2])


@given(cells, st.lists(st.sampled_from("abc"), min_size=7, max_size=7))
def test_a_split_by_group_divides_no_group(reference, groups):
    reference = replace(reference, groups=tuple(groups[: len(reference.samples)]))
    split, cell_groups = split_reference(reference, 4, 0), np.array(groups)[reference.sample]
    assert set(split.fold[reference.label != NONE]) == set(range(split.fold_count))
    if split.unit == "group":
        assert all(len(set(split.fold[cell_groups == group])) == 1 for group in cell_groups)


def test_one_group_is_split_by_sample():
    reference = replace(build_reference([0, 1] * 2, [0, 0, 1, 1]), groups=("donor", "donor"))
    assert split_reference(reference, 4, 0).unit == "sample"
