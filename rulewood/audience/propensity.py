"""Checks whether a model's probabilities can be used as response propensities."""

from rulewood.model import Model

_EXTERNAL_ALGORITHMS = ("pmml", "scikit-learn", "written", "edited")


def get_ranking_error(model: Model) -> str | None:
    """Return why the model's probabilities are not comparable with another model's, or None if they are."""
    provenance = model.provenance
    if model.is_flow:
        return "it is a flow, which has no probability of its own"
    if model.schema.positive is None:
        return "it has no declared positive class"
    if (references := provenance.options.get("references", "all")) != "all":
        return f"its {references} references put its probabilities off the true base rate"
    if provenance.algorithm in _EXTERNAL_ALGORITHMS and not provenance.fingerprint:
        return "it was imported without data, so its probabilities may be off the true base rate"
    return None
