"""Training, novelty scoring, Spearman calibration and labelling."""
