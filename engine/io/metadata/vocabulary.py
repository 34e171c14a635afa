"""Cytometry vocabulary: metals, fluorochromes, antigen synonyms, and names of non-marker channels."""

from __future__ import annotations

import re

from dgcytof.core.samples import Role


def _parse_weights(text: str) -> dict[str, int]:
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


ATOMIC_WEIGHTS = _parse_weights(
    "As 75 Se 79 Br 80 Ar 80 Kr 84 Rb 85 Sr 88 Y 89 Zr 91 Nb 93 Mo 96 Ru 101 Rh 103 Pd 106 Ag 108 Cd 112 "
    "In 115 Sn 119 Sb 122 I 127 Te 127 Xe 131 Cs 133 Ba 137 La 139 Ce 140 Pr 141 Nd 145 Pm 146 Sm 150 Eu 152 "
    "Gd 157 Tb 159 Dy 162 Ho 165 Er 167 Tm 169 Yb 173 Lu 175 Hf 178 Ta 181 W 184 Re 186 Os 190 BCKG 190 "
    "ArAr 80 Ir 192 Pt 195 Au 197 Hg 201 Tl 204 Pb 207 Bi 209"
)
"""An element's isotopes lie within a few mass units of this. ArAr is the argon dimer; BCKG is background."""

UNLABELLED_ROLES: dict[str, Role] = {
    "Ir191": "dna",
    "Ir193": "dna",
    "Ce140": "bead",
    "Ce142": "bead",
    "Pt195": "empty",
    "Rh103": "empty",
    "Pd": "barcode",
    **dict.fromkeys(["Ar", "ArAr", "Kr", "Sn", "I", "Xe", "Cs", "Ba", "Os", "BCKG", "Pb"], "empty"),
}
"""The role of a mass channel that names no antibody, by isotope or by element."""

ROLES: dict[Role, re.Pattern[str]] = {
    "time": re.compile(r"time(\d.*|s|sec|ms|stamp)?|hdrt"),
    "length": re.compile(r"(event|cell)?length"),
    "dna": re.compile(
        r"(ir)?(dna|intercalator|iridium)(ir)?(\d*|[ab])|(cellid|dna)intercalator(ir)?\d*|ir[12]?|hoechst\d*"
    ),
    "viability": re.compile(
        r"(cis|cisplatin|pt)?(viab(ility)?|live(and)?dead|deadlive|deadcells?|dead|live|ld)"
        r"(dye|stain|cisplatin|pt|aqua|blue|violet|nir|nearir|yellow|\d*)"
        r"|(cellid)?cis(platin|plat|pt)?\d*|zombie.*|7aad|dapi|pi|fv[sd]\d*|ghost(dye|red|violet).*|sytox.*"
    ),
    "bead": re.compile(r"(eq\d?|norm|normali[sz]ation)?beads?\d*|eq\d*"),
    "barcode": re.compile(r"(cd45|b2m|cd298|pd|live)?(bc|barcode|barcoding|mcb)(pd|cd45|b2m|cd298)?\d*"),
    "gaussian": re.compile(r"cent(er|re)|offset|width|residual|amplitude"),
    "scatter": re.compile(
        r"[vb]?(fsc|ssc)\d*[bv]?\d*(lin|log)?([ahw]|area|height|width)?|[fs]s(lin|log|int|peak|tof)?[ahw]?"
    ),
    "empty": re.compile(
        r"(empty|blank|unused|none|na|nan|background|bckg|bkg|environ(ment)?|noab)\d*"
        r"|(af|autofluor(escence)?)\d?[ahw]?"
    ),
    "other": re.compile(
        r"(absolute)?(event|cell|row|file|obs)s?(num(ber)?|no|nr|id|index|idx|name|names)?|x|no|id|idx|index"
        r"|unnamed\d*|indexlevel\d+|level0|beaddist|.*(separation|mahalanobis)dist|hdr.*|originalid|orig.*index"
        r"|(opt|fit|bh|t|vi)sne.*|umap.*|pc\d\d?|som(\d*|[xy])"
        r"|(flowsom|phenograph|leiden|louvain|(meta)?cluster(?!in$)).*"
        r"|(sample|batch|label|population|gate|patient|donor|subject|individual|condition|group|plate|well"
        r"|celltype|class|replicate|timepoint|run)s?(id|num(ber)?|no|name|code)?|day|age|sex|date"
        r"|confidence|novelty|weight|probability"
    ),
}
"""Each must match a whole name, in lower case and without punctuation: DNAM-1 and CD19_Dead are markers."""

SAMPLE_COLUMN = re.compile(
    r"(omiq|orig|original|source|in|input|fcs)?(file|sample)(num(ber)?|no|nr|ids?|index|idx|name|code)?"
)
"""The normalized name of a column or channel that states each event's sample."""

MIN_MEAN_SAMPLE_ROWS = 20
"""Such a column identifies events, and not samples, if its values have fewer rows each."""

_MEASUREMENT_WORDS = """
    area perimeter eccentricity solidity extent centroid axis diameter radius orientation circularity convex
    convexity elongation roundness compactness caliper volume size position pos coordinate coordinates coord
    location bbox distance neighbors neighbours image roi fov object cluster clusters score probability
    pseudotime height weight bmi age
"""
MEASUREMENT_WORDS = frozenset(_MEASUREMENT_WORDS.split())
"""Words for a cell's shape, position or donor. Such columns can be distributed as a stain is."""

ANTIGEN = re.compile(
    r"cd\d+([a-z]{0,2}|ace)(\.\d+)?|ig[adegm]\d?[abc]?|hla[a-z]{1,4}|mhc(class)?[i12]*|foxp3|ki67|tbet|eomes"
    r"|(il|ccr|cxcr|cx3cr|ccl|cxcl|tlr|ly|gata)\d+[a-z]{0,2}|(tcr|ifn|tnf|tgf|granzyme|lewis)[a-z]{0,2}\d?"
)
"""Keys that name an antigen beyond doubt. A name that does not match may be an antigen too."""

REPORTER = re.compile(
    r"(?<![a-z])(e?[bcgry]fp|m?cherry|m?scarlet|(td)?tomato|zsgreen|dsred|venus|cfse|ctv|cell ?trace)",
    re.IGNORECASE,
)
"""Fluorescent proteins and tracking dyes, which are markers without an antibody."""

FLUOROCHROME = re.compile(
    r"(?<![A-Za-z0-9])(?:FITC|PE|APC|PerCP|ECD|PC[57]|AmCyan|Pac(?:ific)? ?(?:Blue|Orange)|Texas ?Red"
    r"|(?:BU?V|BB|AF|Ax|V|CF|SB|eF|eFluor|Qdot|Alexa(?: ?Fluor\W?)?|Dazzle|Fire|Vio|Spark ?[A-Z]+) ?\d{3}"
    r"|Vio(?:Blue|Green)|Cy ?\d(?:[.-]5)?|(?<=APC.)(?:H7|R700)|R718|R[BY]\d{3}|cFluor ?[A-Z]{1,3}\d{3}"
    r"|(?:PE|APC|PerCP)Cy\d(?:\.5)?)(?![A-Za-z0-9])",
    re.IGNORECASE,
)

_SAME_ANTIGEN = """
    cd3=cd3e cd8=cd8a cd11b=mac1 cd25=il2ra cd45r=b220 cd54=icam1 cd56=ncam=ncam1 cd62l=lselectin cd90=thy1
    cd95=fas cd107a=lamp1 cd117=ckit cd122=il2rb cd123=il3r=il3ra cd127=il7r=il7ra cd134=ox40 cd135=flt3
    cd137=41bb cd141=bdca3 cd152=ctla4 cd154=cd40l cd159a=nkg2a cd161=klrb1 cd1c=bdca1 cd181=cxcr1
    cd182=cxcr2 cd183=cxcr3 cd184=cxcr4 cd185=cxcr5 cd186=cxcr6 cd191=ccr1 cd192=ccr2 cd193=ccr3 cd194=ccr4
    cd195=ccr5 cd196=ccr6 cd197=ccr7 cd199=ccr9 cd209=dcsign cd223=lag3 cd226=dnam1 cd272=btla cd273=pdl2
    cd274=pdl1 cd278=icos cd279=pd1 cd294=crth2 cd303=bdca2 cd304=bdca4 cd314=nkg2d cd326=epcam cd335=nkp46
    cd336=nkp44 cd337=nkp30 cd357=gitr cd366=tim3 tcrgd=gdtcr tcrab=abtcr granzymeb=gzmb=grzb=gzb
"""
SYNONYMS = {name: group.split("=")[0] for group in _SAME_ANTIGEN.split() for name in group.split("=")}
"""Maps the key of each antigen name to the first key of its group."""
