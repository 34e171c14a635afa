"""Data sets, timing and tables that several benchmarks use."""
