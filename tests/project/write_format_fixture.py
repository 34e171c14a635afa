"""Write `format_N.zip` for the current format: `python tests/project/write_format_fixture.py`.

Run it only before that format is released. Afterwards, the archive is what later releases must open.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import dgcytof
from dgcytof.io.result_files import FORMAT_VERSION
from dgcytof.simulate import write_study

if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        study = write_study(
            Path(directory),
            samples=2,
            cells=500,
            reference_cells=1500,
            markers=13,
            planted=0.1,
            shifted=1,
            ungated=0.05,
        )
        reference = pd.read_parquet(study.reference)
        reference["label"] = reference["label"].mask(reference["label"] == "Memory CD8 T")
        children = ["Naive CD4 T", "Memory CD4 T", "Naive CD8 T"]
        hierarchy = pd.DataFrame({"population": children, "parent": "T cells"})
        model = dgcytof.train(reference, hierarchy=hierarchy, device="cpu")
        out = Path(directory, "results")
        settings = ["device=cpu", "batch=populations", "report.enabled=false"]
        dgcytof.annotate(study.cohort, model, out, samples=study.sheet, overrides=settings)
        for unused in (study.reference, out / ".dgcytof" / "inputs.json"):  # The latter has absolute paths.
            unused.unlink()
        shutil.rmtree(out / ".dgcytof" / "checkpoints")
        shutil.make_archive(str(Path(__file__).with_name(f"format_{FORMAT_VERSION}")), "zip", directory)
