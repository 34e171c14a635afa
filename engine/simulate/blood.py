"""An invented panel and the blood populations that it stains. The first 13 markers separate them all."""

import numpy as np

from dgcytof.core.errors import SettingsError
from dgcytof.core.samples import Channel

_PANEL = """
    Y89:CD45 Er170:CD3 Nd145:CD4 Nd146:CD8a Nd144:CD19 Er168:CD14 Nd148:CD16 Dy163:CD56 Yb173:HLA-DR
    Nd150:CD45RA Sm147:CD11c Nd143:CD123 Dy161:CD38 Yb171:CD20 Sm154:CD27 Er167:CCR7 Sm149:CD45RO
    Eu153:CD25 Yb176:CD127 Tm169:CD33 Bi209:CD11b Yb174:IgD Eu151:CD161 Dy164:TCRgd Gd155:CD57 Gd160:CD28
    Gd156:CXCR3 Gd158:CXCR5 Sm152:CCR4 Pr141:CCR6 Yb172:CD66b Er166:CD294 Ho165:CD7 Lu175:CD5 Nd142:CD2
    Tb159:CD1c Dy162:CD64 Gd157:CD24 La139:CD21 In115:CD44 Cd106:CD62L Cd110:CD94 Cd111:CD86 Cd112:CD36
    Cd113:CD95 Cd114:IgM Cd116:CD69 Pt194:CD22 Pt195:CD40 Pt196:CD43 Pt198:NKG2D Au197:CD303 Te122:CD141
    Te124:CD163 Te125:CD32 Te126:CD39 Te128:CD73 Te130:CD31 Se76:CD34 Se77:CD117 Se78:CD138 Se82:CD26
    Pd104:CD49d Pd105:CD244
"""

# A marker's brightness is its median on the arcsinh scale. One that is not listed is negative.
_T = "CD45:5 CD3:4.6 CD7:3.6 CD5:4 CD2:3.5 CD44:3.5 CD43:3.5 CD49d:2"
_NAIVE = "CD45RA:4.2 CD27:4 CCR7:3.8 CD127:2.8 CD28:3.2 CD38:2 CD62L:4 CD31:2.2 CD26:2"
_MEMORY = "CD45RA:0.8 CD45RO:4 CD27:3 CCR7:1.8 CD127:3 CD28:3.4 CD95:3 CD44:4.4 CD62L:2.2 CD26:2.8"
_NK = "CD45:4.7 CD45RA:4.2 CD7:4.4 CD38:3.2 CD161:2.8 CD11b:2 CD2:2.2 CD43:4 CD244:3 NKG2D:2.6 CD94:2.6"
_MYELOID = "CD45:4.6 CD11c:4.4 HLA-DR:4 CD4:1.8 CD44:4.5 CD86:2.8 CD32:3.4 CD31:3.2 CD39:2.6 CD43:3"

_POPULATIONS = {
    "Naive CD4 T": (15, f"{_T} {_NAIVE} CD4:4.2"),
    "Memory CD4 T": (18, f"{_T} {_MEMORY} CD4:4.3 CD25:1.5 CCR4:2.2 CCR6:1.2 CD161:1"),
    "Naive CD8 T": (8, f"{_T} {_NAIVE} CD8a:5 CXCR3:1.4 NKG2D:2.6 CD73:2.2"),
    "Memory CD8 T": (9, f"{_T} {_MEMORY} CD8a:4.8 CXCR3:2.6 CD57:1.6 NKG2D:2.8 CD244:2.2"),
    "B": (
        10,
        "CD45:4.8 CD19:4.2 CD20:4.6 HLA-DR:4.8 CD45RA:4.6 CD38:2.2 IgD:3.8 CXCR5:3.4 CCR6:3 CCR7:2.2 CD24:3 "
        "CD21:3.6 IgM:3.2 CD22:3.8 CD40:3 CD32:3.4 CD1c:1.6 CD39:2.6 CD73:2.6 CD44:3 CD62L:2.8",
    ),
    "NK": (11, f"{_NK} CD56:3.2 CD16:4.4 CD57:3.4 CD8a:1.2 CD11c:1"),
    "CD56bright NK": (1, f"{_NK} CD56:5 CD16:0.8 CD45RA:3.2 CD94:4.2 CD62L:3.6 CD117:1.6 CD11c:1.6"),
    "Classical monocytes": (
        22,
        f"{_MYELOID} CD14:4.5 CD33:4.2 CD11b:4.4 CD38:3.4 CD123:1 CD64:3.6 CD36:4.4 CD163:2.8 CD45RO:2.6",
    ),
    "Non-classical monocytes": (
        3,
        f"{_MYELOID} CD14:1.4 CD16:4.2 CD33:2.6 CD11b:3.2 CD45RA:3 CD123:1.8 CD11c:5 CD38:0.8 CD36:2",
    ),
    "Dendritic cells": (1.6, f"{_MYELOID} HLA-DR:5.4 CD33:4 CD38:3.6 CD123:1.4 CD1c:3.8 CD141:1.8 CD11b:1.8"),
    "Plasmacytoid DC": (
        0.5,
        "CD45:4.2 CD123:5 HLA-DR:4.4 CD45RA:4.4 CD4:2.8 CD38:3.2 CXCR3:3 CD303:4 CD36:3",
    ),
    "Basophils": (0.6, "CD45:3.4 CD123:4.6 CD38:4 CD294:3.8 CD11b:3 CD25:1.8 CD33:2 CD11c:1.4 CD32:3.6"),
    "Plasmablasts": (0.3, "CD45:4.2 CD19:3 CD38:6 CD27:5 HLA-DR:3.4 CD45RA:3.4 CD138:2.4 CD43:4 CD95:3"),
    "NKT": (0, f"{_T} CD56:4 CD8a:2.4 CD16:1.6 CD45RA:3 CD161:3.8 CD57:3.6 CD94:3 CD244:3 NKG2D:2.8 CD5:2.8"),
}

POPULATIONS = tuple(_POPULATIONS)
PLANTED = POPULATIONS[-1]
"""The population that the reference lacks. It is simulated only if `planted` is positive."""

FRACTIONS = np.array([percentage for percentage, _ in _POPULATIONS.values()]) / 100


def marker_channels(markers: int) -> tuple[Channel, ...]:
    """Return the panel's first `markers` channels, named as a Helios names them."""
    panel = [entry.split(":") for entry in _PANEL.split()]
    if not 13 <= markers <= len(panel):
        raise SettingsError(f"The simulator has panels of 13 to {len(panel)} markers, not {markers}.")
    channels = []
    for isotope, marker in panel[:markers]:
        metal = isotope.rstrip("0123456789")
        mass = int(isotope.removeprefix(metal))
        channels.append(Channel(f"{isotope}Di", f"{mass}{metal}_{marker}", marker, mass))
    return tuple(channels)


def compute_median_counts(markers: int) -> np.ndarray:
    """Return, per population and marker, the median ion count of an average cell, without background."""
    names = [channel.marker for channel in marker_channels(markers)]
    stains = [dict(entry.split(":") for entry in stain.split()) for _, stain in _POPULATIONS.values()]
    return 5 * np.sinh([[float(stain.get(name, 0)) for name in names] for stain in stains])
