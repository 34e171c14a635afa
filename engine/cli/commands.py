"""Each command's arguments and help."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    flag: str
    metavar: str
    help: str
    required: bool = False
    default: str | None = None
    is_repeatable: bool = False
    takes_list: bool = False


@dataclass(frozen=True)
class PathArgument:
    """A command's positional paths, and the API's name for them."""

    keyword: str
    metavar: str
    help: str
    is_repeatable: bool = True


@dataclass(frozen=True)
class Command:
    summary: str
    paths: PathArgument | None
    options: tuple[Option, ...]
    settings: tuple[str, ...]
    example: str


REFERENCE = PathArgument(
    "reference",
    "REFERENCE",
    "a table with a label column (empty = ungated), a directory with one FCS file per gate, "
    "or a FlowJo or Gating-ML file with its FCS files",
)
INPUT = PathArgument("inputs", "INPUT", "an FCS, Parquet, CSV or h5ad file, or a directory of them")
PANEL = Option("--panel", "SHEET", "panel sheet: fcs_colname, antigen, marker_class")
SAMPLES = Option("--samples", "SHEET", "sample sheet: file_name, sample_id, batch and any other columns")
OUT = Option("--out", "DIR", "directory for the results", required=True)
OUT_MODEL = Option("--out", "MODEL", "file for the model", required=True)
HIERARCHY = Option("--hierarchy", "SHEET", "the gate tree: population, parent")
REFERENCE_OPTIONS = (
    PANEL,
    Option("--label-column", "NAME", "a table's column of populations", default="label"),
    Option(
        "--parent",
        "FILE",
        "the FCS file that the gates were cut from, for its ungated cells",
        is_repeatable=True,
    ),
)

SCALE_SETTINGS = "scale=auto|counts|arcsinh  cofactor=5"
METHOD_SETTINGS = "method=default|paper  seed=0"
EXECUTION_SETTINGS = "device=auto|cpu|cuda  workers=N  overwrite=true"

COMMANDS = {
    "demo": Command(
        "simulate a study, train, annotate, and find its planted population",
        None,
        (Option("--out", "DIR", "directory for the study, the model and the results", default="demo"),),
        ("demo.samples=N  demo.cells=N", METHOD_SETTINGS, EXECUTION_SETTINGS),
        "--out demo",
    ),
    "inspect": Command(
        "check that files' panels fit, or list what defines a model's populations",
        INPUT,
        (
            Option("--model", "MODEL", "also check the files against this model"),
            PANEL,
            Option("--write-panel", "SHEET", "write a panel sheet to start from"),
        ),
        ("overwrite=true",),
        "cohort/ --model model",
    ),
    "preprocess": Command(
        "normalise to beads, debarcode and compensate an instrument's files",
        PathArgument("inputs", "INPUT", "an FCS file as the instrument wrote it, or a directory of them"),
        (
            OUT,
            Option("--beads", "auto|none|eq4|eq6|MASS,...", "the normalisation beads", default="auto"),
            Option("--baseline", "FILE", "baseline.json of an earlier run, to normalise to the same level"),
            Option("--key", "SHEET", "barcode key: a row per sample, a column per mass"),
            Option("--spillover", "SHEET", "spillover matrix: emitting metals by receiving metals"),
            Option("--single-stains", "FILE", "FCS file of single-stained beads, to estimate that matrix"),
        ),
        ("report.enabled=false", EXECUTION_SETTINGS),
        "raw/ --key key.csv --out prepared",
    ),
    "train": Command(
        "learn the populations of gated cells, or those of a marker table",
        REFERENCE,
        (
            OUT_MODEL,
            *REFERENCE_OPTIONS,
            HIERARCHY,
            Option("--table", "SHEET", "populations by markers; REFERENCE is then unlabelled cells"),
            Option(
                "--without",
                "MARKER",
                "markers that a cohort lacks; REFERENCE is then a model",
                takes_list=True,
            ),
        ),
        (METHOD_SETTINGS, SCALE_SETTINGS, EXECUTION_SETTINGS),
        "gates/ --panel panel.csv --out model",
    ),
    "annotate": Command(
        "label a cohort, and discover the populations that nobody gated",
        INPUT,
        (
            Option("--model", "MODEL", "from train or promote", required=True),
            OUT,
            SAMPLES,
            PANEL,
        ),
        (
            "batch=auto|none|populations|cca  'export=[fcs,h5ad,csv]'",
            "discovery.enabled=false  report.enabled=false  seed=0",
            SCALE_SETTINGS,
            EXECUTION_SETTINGS,
        ),
        "cohort/ --model model --samples samples.csv --out results export=fcs",
    ),
    "cluster": Command(
        "group a cohort into populations, without gates",
        INPUT,
        (OUT, SAMPLES, PANEL),
        ("cluster.count=N  report.enabled=false  seed=0", SCALE_SETTINGS, EXECUTION_SETTINGS),
        "cohort/ --samples samples.csv --out results",
    ),
    "compare": Command(
        "test which populations and markers differ between conditions",
        PathArgument(
            "results", "RESULTS", "the directory that annotate or cluster wrote", is_repeatable=False
        ),
        (
            Option("--by", "COLUMN", "the sample sheet's column of groups, or of numbers", required=True),
            Option("--baseline", "LEVEL", "the group that the others are compared with"),
            Option("--pair", "COLUMN", "the column that pairs samples, such as the patient"),
            Option("--covariate", "COLUMN", "a column to adjust for", is_repeatable=True),
            Option("--samples", "SHEET", "a sample sheet with further or corrected columns"),
            Option(
                "--inputs",
                "INPUT",
                "the run's input files or their directory, if they have moved",
                takes_list=True,
            ),
            OUT,
        ),
        ("compare.state=false  compare.min_cells=10  report.enabled=false", EXECUTION_SETTINGS),
        "results --by condition --pair patient_id --out comparison",
    ),
    "evaluate": Command(
        "score the method on held-out gated cells",
        REFERENCE,
        (
            OUT,
            *REFERENCE_OPTIONS,
            HIERARCHY,
            Option("--group", "COLUMN", "keep each group's samples in one fold (default: donor, if present)"),
        ),
        (
            "evaluate.folds=4  evaluate.split=auto|cells  evaluate.hide=true",
            METHOD_SETTINGS,
            SCALE_SETTINGS,
            EXECUTION_SETTINGS,
        ),
        "gates/ --out scores evaluate.hide=true",
    ),
    "tune": Command(
        "search the network's layers, penalty and dropout by particle swarm",
        REFERENCE,
        (OUT, *REFERENCE_OPTIONS),
        (
            "tune.particles=N  tune.rounds=N  tune.folds=N",
            METHOD_SETTINGS,
            SCALE_SETTINGS,
            EXECUTION_SETTINGS,
        ),
        "gates/ --out search\n  dgcytof train gates/ --config search/best.yaml --out model",
    ),
    "promote": Command(
        "name new clusters, and get a model that knows them",
        PathArgument("results", "DIR", "the directory that annotate wrote", is_repeatable=False),
        (
            Option(
                "--names",
                "SHEET",
                "cluster, name; the report saves one. Or CLUSTER=NAME, repeated",
                required=True,
                is_repeatable=True,
            ),
            OUT_MODEL,
        ),
        ("seed=N  device=auto|cpu|cuda  overwrite=true",),
        "results --names names.csv --out model2",
    ),
    "doctor": Command(
        "list devices and versions, and check the GPU against the CPU",
        None,
        (),
        ("device=auto|cpu|cuda",),
        "device=cuda",
    ),
    "settings": Command("list every setting with its value and meaning", None, (), (), "method=paper"),
}
