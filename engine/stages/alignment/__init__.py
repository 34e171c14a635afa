"""Batch correction, gate adaptation and marker faults: what each sample needs before it is labelled."""
