import pytest

from dgcytof.simulate import write_study
from dgcytof.workflows.annotate import labelling
from tests.annotate.runs import run_annotate


@pytest.fixture(scope="session")
def uneven_study(tmp_path_factory):
    """A file of two partitions, two small files and a shifted one, with artifacts."""
    directory, sizes = tmp_path_factory.mktemp("uneven"), [3000, 530_000, 800, 6000]
    return write_study(directory, cells=sizes, reference_cells=100, shifted=1, artifact_fraction=0.03)


@pytest.fixture(scope="session")
def baseline(uneven_study, model, tmp_path_factory):
    """The results that every other way of running `uneven_study` must give."""
    results = run_annotate(uneven_study.files, model, tmp_path_factory.mktemp("baseline"), "workers=1")
    assert "novel_1" in results.populations
    return results


@pytest.fixture
def labelled_sizes(monkeypatch):
    """The size of every partition that this process classifies from now on."""
    sizes, label_chunks = [], labelling._label_chunks

    def record_sizes(annotator, partitions):
        sizes.extend(partition.event_count for partition in partitions)
        return label_chunks(annotator, partitions)

    monkeypatch.setattr(labelling, "_label_chunks", record_sizes)
    return sizes
