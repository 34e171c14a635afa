"""Data types, errors and message helpers that every layer uses."""
