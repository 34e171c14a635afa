"""The tables and figures of the DGCyTOF paper, measured anew beside the published ones."""
