"""Networks that scikit-learn's pipelines, cross-validation and searches can use."""

try:
    import sklearn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "nbtensor.estimators needs scikit-learn: pip install 'nbtensor[sklearn]'."
    ) from error

from nbtensor.estimators.networks import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]
