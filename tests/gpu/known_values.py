"""Figures of the seed workloads that were computed independently of this project's references."""

import json
from pathlib import Path

import numpy as np


def known_values(family: str) -> dict[str, dict[str, dict[str, float]]]:
    """By case and result."""
    return json.loads((Path(__file__).parents[1] / "bench" / f"{family}_known_values.json").read_text())


def least_error(array: np.ndarray, norm: float, probe: float) -> float:
    """A lower bound on the relative error against any array with this norm and this Σ x[i]·cos(i)."""
    values, cosines = array.astype(np.float64).ravel(), np.cos(np.arange(array.size))
    return max(abs(np.linalg.norm(values) - norm), abs(values @ cosines - probe) / np.linalg.norm(cosines)) / norm
