"""Typed settings and their Hydra configuration."""
