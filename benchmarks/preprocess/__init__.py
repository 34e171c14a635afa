"""Accuracy, speed and memory of `dgcytof preprocess`."""
