"""What `cluster` and `train --table` share: from an ungated cohort to a pool of cells, and to a model."""
