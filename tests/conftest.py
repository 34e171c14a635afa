"""Fixtures that all tests share: one small simulated study, trained on and annotated once."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

ROOT = Path(__file__).parent.parent

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public data sets, which are not part of the project."""
    directory = Path(os.environ.get("DGCYTOF_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"no public data in {directory}; set DGCYTOF_DATA")
    return directory.resolve()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    from dgcytof.backends import select_backend, selection

    if request.param == "cuda" and (reason := selection.find_gpu_unavailable_reason()):
        pytest.skip(f"needs a CUDA GPU: {reason.cause}")
    return select_backend(request.param)


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A gated reference and a cohort that holds a population which the reference lacks. Do not change it."""
    from dgcytof.simulate import write_study

    return write_study(tmp_path_factory.mktemp("study"), samples=4, cells=5000, reference_cells=12_000)


@pytest.fixture(scope="session")
def model_path(study, tmp_path_factory):
    import dgcytof

    path = tmp_path_factory.mktemp("model") / "model"
    dgcytof.train(study.reference, out=path, device="cpu", overrides=["method.network.batches=1500"])
    return path


@pytest.fixture(scope="session")
def model(model_path):
    from dgcytof.io.model_file import load_model

    return load_model(model_path)


@pytest.fixture(scope="session")
def results(study, model_path, tmp_path_factory):
    """The whole default job on the study's cohort. Copy its directory before changing anything in it."""
    import dgcytof

    out = tmp_path_factory.mktemp("results") / "results"
    return dgcytof.annotate(study.cohort, model=model_path, out=out, samples=study.sheet, device="cpu")
