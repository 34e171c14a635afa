"""Executors, and the map-reduce operation over a cohort."""
