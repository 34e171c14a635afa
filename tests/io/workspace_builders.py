"""FlowJo workspaces for tests, written as text from the gates' definitions and their expected counts."""

from collections import Counter
from xml.sax.saxutils import quoteattr

import numpy as np

from dgcytof.conf.settings import Settings
from dgcytof.io.gates.reference import read_reference
from tests.io.builders import write_fcs

NAMESPACES = " ".join(
    f'xmlns:{prefix}="http://www.isac-net.org/std/Gating-ML/v2.0/{name}"'
    for prefix, name in {
        "gating": "gating",
        "transforms": "transformations",
        "data-type": "datatypes",
    }.items()
)
MARKERS = ["CD3", "CD4", "CD8", "CD19", "CD56", "CD14"]
PHENOTYPES = {
    "CD4 T": ["CD3", "CD4"],
    "CD8 T": ["CD3", "CD8"],
    "DN T": ["CD3"],
    "B": ["CD19"],
    "NK": ["CD56"],
    "monocytes": ["CD14"],
    "doublets": ["CD19", "CD56"],
}
COUNTS = {"CD4 T": 120, "CD8 T": 90, "DN T": 30, "B": 70, "NK": 50, "monocytes": 40}
EXPECTED_COUNTS = {"CD4 T": 120, "CD8 T": 90, "B": 70, "NK": 50, None: 70}
ARCSINH = "fasinh", {"T": 12000, "M": 3.25, "A": 0.7}


def make_blood(counts=COUNTS, seed=0):
    """Events in the order of `counts`. Positive values lie between 60 and 160, and negative ones below 3."""
    is_positive = np.repeat(
        [[marker in PHENOTYPES[name] for marker in MARKERS] for name in counts], list(counts.values()), axis=0
    )
    random = np.random.default_rng(seed).random(is_positive.shape)
    return np.where(is_positive, 60 + 100 * random, 3 * random).astype(np.float32)


def build_dimension(channel, minimum=None, maximum=None, attributes=""):
    bounds = {"min": minimum, "max": maximum}
    attributes += "".join(f' gating:{key}="{value}"' for key, value in bounds.items() if value is not None)
    name = f'<data-type:fcs-dimension data-type:name="{channel}"/>'
    return f"<gating:dimension {attributes}>{name}</gating:dimension>"


def build_vertices(points):
    coordinates = ("".join(f'<gating:coordinate data-type:value="{x}"/>' for x in point) for point in points)
    return "".join(f"<gating:vertex>{text}</gating:vertex>" for text in coordinates)


def build_node(name, count, content, children=(), tag="Population"):
    subpopulations = f"<Subpopulations>{''.join(children)}</Subpopulations>"
    return f'<{tag} name={quoteattr(name)} count="{count}">{content}{subpopulations}</{tag}>'


def build_shape(name, count, shape, content, children=(), is_inside=True):
    gate = f'<Gate><gating:{shape} eventsInside="{int(is_inside)}">{content}</gating:{shape}></Gate>'
    return build_node(name, count, gate, children)


def build_range(name, count, channel, *children, minimum=30, maximum=250, is_inside=True):
    dimension = build_dimension(channel, minimum, maximum)
    return build_shape(name, count, "RectangleGate", dimension, children, is_inside)


def build_boolean(name, count, operator, operands, *children):
    dependents = "".join(f"<Dependent name={quoteattr(operand)}/>" for operand in operands)
    return build_node(name, count, f"<Dependents>{dependents}</Dependents>", children, f"{operator}Node")


def build_lineages(*t_cell_gates, doublet_count=0):
    subsets = build_range("CD4 T", 120, "CD4"), build_range("CD8 T", 90, "CD8")
    return [
        build_range("T cells", 240, "CD3", *subsets, *t_cell_gates),
        build_range("B", 70 + doublet_count, "CD19"),
        build_range("NK", 50 + doublet_count, "CD56"),
    ]


def build_matrix(rows, detectors, coefficients):
    spillovers = "".join(
        f'<transforms:spillover data-type:parameter="{row}">'
        + "".join(
            f'<transforms:coefficient data-type:parameter="{name}" transforms:value="{value}"/>'
            for name, value in zip(detectors, values, strict=True)
        )
        + "</transforms:spillover>"
        for row, values in zip(rows, coefficients, strict=True)
    )
    return f'<transforms:spilloverMatrix prefix="Comp-" suffix="">{spillovers}</transforms:spilloverMatrix>'


def build_sample(
    gates, event_count=400, uri="donor.fcs", *, name=None, axes=(), keywords=(), matrix="", sample_id=1
):
    transforms = "".join(
        f"<transforms:{tag} {' '.join(f'transforms:{key}={quoteattr(str(x))}' for key, x in values.items())}>"
        f'<data-type:parameter data-type:name="{channel}"/></transforms:{tag}>'
        for channel, (tag, values) in (dict.fromkeys(MARKERS, ARCSINH) | dict(axes)).items()
    )
    pairs = "".join(f'<Keyword name="{key}" value="{value}"/>' for key, value in dict(keywords).items())
    return f"""<Sample><DataSet uri="file:/D:/study/{uri}" sampleID="{sample_id}"/>{matrix}
        <Transformations>{transforms}</Transformations><Keywords>{pairs}</Keywords>
        <SampleNode name="{name or uri.rpartition("/")[2]}" count="{event_count}" sampleID="{sample_id}">
        <Subpopulations>{"".join(gates)}</Subpopulations></SampleNode></Sample>"""


def write_workspace(directory, *samples, groups=""):
    path = directory / "study.wsp"
    path.write_text(
        f'<Workspace flowJoVersion="10.9.0" {NAMESPACES}><Groups>{groups}</Groups>'
        f"<SampleList>{''.join(samples)}</SampleList></Workspace>"
    )
    return path


def read_gated_file(directory, gates, events=None, names=MARKERS, fcs_keywords=(), **sample_options):
    events = make_blood() if events is None else events
    write_fcs(directory / "donor.fcs", events, names, keywords=fcs_keywords)
    return read_reference(
        [write_workspace(directory, build_sample(gates, len(events), **sample_options))], Settings()
    )


def count_labels(reference):
    """The cells of each population, and under None the ungated ones."""
    return dict(Counter(reference.populations[code] if code >= 0 else None for code in reference.label))


def count_enclosed_cells(reference):
    codes = () if reference.enclosing_gate is None else reference.enclosing_gate
    return dict(Counter(reference.enclosing_gates[code] for code in codes if code >= 0))
