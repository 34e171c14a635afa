"""Settings of batch correction. `batch=` chooses the method."""

from dataclasses import dataclass

from dgcytof.conf.fields import setting


@dataclass
class AlignmentSettings:
    cells: int = setting(20_000, "the most cells of a batch that its correction is fitted on", at_least=1000)
    withhold: bool = setting(True, "give no counts that a broken marker or an unrecognisable sample spoils")
