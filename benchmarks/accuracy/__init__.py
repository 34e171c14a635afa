"""Accuracy and discovery on public data, beside other classifiers on the same splits."""
