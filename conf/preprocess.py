"""Settings of `dgcytof preprocess`."""

from dataclasses import dataclass

from dgcytof.conf.fields import setting


@dataclass
class PreprocessSettings:
    bead_window: int = setting(
        201, "consecutive beads in the running median; fewer in a short file", at_least=1, at_most=10_001
    )
    cutoff: float | None = setting(
        None, "least separation for every barcode; unset fits one to each", at_least=0, at_most=1
    )
