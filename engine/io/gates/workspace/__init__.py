"""FlowJo workspaces and Gating-ML files: their gates, applied to FCS files and checked by their counts."""
