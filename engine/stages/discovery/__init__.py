"""Find the groups of cells that the reference lacks or left ungated."""
