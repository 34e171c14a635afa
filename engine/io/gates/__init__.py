"""Readers of gated references: labelled tables, gate files and workspaces."""
