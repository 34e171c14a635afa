"""Bead normalisation, debarcoding and spillover compensation: arrays in and arrays out."""
