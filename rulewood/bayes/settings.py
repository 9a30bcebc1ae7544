"""The hyperparameters of a naive Bayes model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BayesSettings:
    """The hyperparameters that are stored with the model and applied when it is compiled."""

    smoothing: float = 1.0
    """Pseudocount added to each class's count in every non-empty bin."""
    evidence_weight: float = 1.0
    """Multiplies every log-likelihood. Below 1 if features are strongly correlated."""
    variance_floor: float = 0.001
    """Minimum variance of a Gaussian feature in one class, as a fraction of its overall variance."""
