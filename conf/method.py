"""Settings of the method. The defaults here are `method=default`; `method/paper.yaml` lists the paper's."""

from dataclasses import dataclass, field

from dgcytof.conf.fields import setting


@dataclass
class NetworkSettings:
    hidden: list[int] = setting([64], "width of each hidden layer", at_least=1, at_most=4096)
    standardise: bool = setting(True, "divide each marker by its standard deviation")
    steps: int = setting(48, "learned cuts on single markers, beside the z-scores", at_least=0, at_most=1024)
    epochs: int = setting(300, "passes over the reference, but at least 1,000 batches", at_least=1)
    batches: int = setting(2500, "maximum number of batches, whatever `epochs` says", at_least=1)
    batch_size: int = setting(512, "cells in a batch", at_least=8, at_most=16384)
    learning_rate: float = setting(0.02, "AdamW's maximum learning rate", above=0, at_most=1)
    one_cycle: bool = setting(True, "raise the rate, then lower it; if false, lower it only in the last 5%")
    balance: float = setting(0.5, "0 samples populations by size, 1 equally often", at_least=0, at_most=1)
    prior: float = setting(1.0, "fraction of that balancing that the outputs undo", at_least=0, at_most=1)
    tolerance: float = setting(0.0, "of mislabelled cells; 0 is plain cross-entropy", at_least=0, below=1)
    jitter: float = setting(0.3, "maximum deviation of the noise added to real cells", at_least=0, at_most=2)
    synthetic: float = setting(0.1, "fraction of a batch that the teacher labels", at_least=0, at_most=0.9)
    swap: float = setting(0.1, "fraction of their markers taken from another cell", at_least=0, at_most=0.5)
    weight_decay: float = setting(0.01, "AdamW's decay of the weights", at_least=0, at_most=1)
    marker_penalty: float = setting(0.0003, "group penalty on each marker's first-layer weights", at_least=0)
    l1: float = setting(0.0, "penalty on the sum of absolute weights", at_least=0)
    l2: float = setting(0.0, "penalty on the sum of squared weights", at_least=0)
    dropout: float = setting(0.0, "fraction of hidden units dropped in training", at_least=0, below=1)
    keep_weights: float = setting(0.4, "fraction of the weights that pruning keeps", above=0, at_most=1)


@dataclass
class CalibrationSettings:
    against: str = setting(
        "reference", "whose cells calibration compares with", choices=("reference", "cohort")
    )
    rounds: int = setting(20, "most rounds against the cohort", at_least=1)
    likely: float = setting(0.9, "least probability, as a share of the best match's", at_least=0, at_most=1)


@dataclass
class MethodSettings:
    name: str = setting("default", "the method's name in results")
    network: NetworkSettings = field(default_factory=NetworkSettings)
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    learn_ungated: bool = setting(True, "learn the reference's ungated cells as a class")
    adapt_gates: bool = setting(True, "move gates into the density valleys of each sample, where the lab did")
    held_out: float = setting(0.2, "share of the reference held out for scoring", above=0, at_most=0.5)
    refit: bool = setting(True, "learn from every cell; if false, the held-out ones set the thresholds")
    uncertain: float = setting(0.002, "share of cells set aside for low confidence", at_least=0, below=1)
    unusual: float = setting(0.05, "share of cells set aside for high novelty", at_least=0, below=1)
    far: float = setting(0.004, "share of cells too unusual to be returned", at_least=0, below=1)
    neighbours: int = setting(15, "UMAP's neighbours in discovery", at_least=2, at_most=200)
    min_dist: float = setting(0.0, "UMAP's least distance in discovery", at_least=0, below=1)
    min_samples: int = setting(10, "HDBSCAN's neighbours", at_least=1, at_most=1000)
    min_cluster_size: int = setting(25, "HDBSCAN's smallest cluster", at_least=2)
    enrichment: float = setting(
        3.5, "how many times commoner than in the reference a novel cluster is; 0 takes all", at_least=0
    )


@dataclass
class DiscoverySettings:
    enabled: bool = setting(True, "look for new clusters")
    pool: int = setting(20_000, "most cells that a clustering is fitted on", at_least=100, at_most=200_000)
