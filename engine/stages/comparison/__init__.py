"""Tests of differential abundance and state, with the sample as the unit."""
