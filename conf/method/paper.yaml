# The DGCyTOF paper's steps 1 to 4, as settings of the same stages.
name: paper
network:
  hidden: [128, 64, 32]
  standardise: false
  steps: 0
  epochs: 50
  batches: 40000
  batch_size: 256
  learning_rate: 0.001
  one_cycle: false
  balance: 0.0
  jitter: 0.0
  synthetic: 0.0
  weight_decay: 0.0
  marker_penalty: 0.0
  keep_weights: 1.0
calibration:
  against: cohort
  likely: 0.0
learn_ungated: false
adapt_gates: false
uncertain: 0.05
unusual: 0.0
far: 0.0
held_out: 0.1
refit: false
neighbours: 5
min_dist: 0.01
min_samples: 1
min_cluster_size: 10
enrichment: 0.0
