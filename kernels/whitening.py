"""Mahalanobis distances as one triangular matrix product, which halves their cost."""

import numpy as np


def triangularise(centre: np.ndarray, whiten: np.ndarray, multiple: int) -> np.ndarray:
    """Per class, `T` such that `|(x - centre) @ whiten| = |T[0] + x @ T[1:]|`, with `T[1:]` lower triangular.

    Columns of zeros are added up to a `multiple`.
    """
    markers = centre.shape[1]
    lower = np.asarray(np.linalg.qr(whiten.astype(np.float64).mT, mode="r")).mT
    lower = np.pad(lower, ((0, 0), (0, 0), (0, markers + -markers % multiple - lower.shape[2])))
    origin = -np.einsum("km,kmj->kj", centre, lower)
    return np.concatenate([origin[:, None], lower], axis=1).astype(np.float32)
