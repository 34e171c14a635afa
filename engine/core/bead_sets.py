"""The masses in each kind of calibration bead."""

BEAD_SETS = {
    "eq4": (140, 151, 153, 165, 175),
    "eq6": (89, 115, 140, 159, 175, 209),
    "five-element": (139, 141, 159, 169, 175),
}
