"""File input and output: events, gates, sheets, models and output directories."""
