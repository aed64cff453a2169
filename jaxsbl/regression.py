"""The relevance vector machine as a scikit-learn regressor. It needs the ``sklearn`` extra."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jaxsbl.estimation.linear import fit_linear
from jaxsbl.solvers.newton import Newton

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.metrics.pairwise import kernel_metrics, pairwise_kernels
    from sklearn.utils import Tags, check_array, check_scalar
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jaxsbl.regression needs scikit-learn 1.6 or later: pip install 'jaxsbl[sklearn]'"
    ) from error

# Counted samples are repeated only up to this many entries of the dictionary.
_MOST_ENTRIES = 2**24


class RVR(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Relevance vector regression: a sparse linear model in kernels or features, with error bars.

    Each target is fitted on its own, with its own noise, in double precision.

    Parameters
    ----------
    kernel
        A name that ``sklearn.metrics.pairwise_kernels`` knows, ``"precomputed"``, or a function of
        two sets of samples that gives their kernel matrix. ``None`` selects among the features.
    gamma, degree, coef0
        The kernel's parameters, as for ``sklearn.svm.SVR``. ``gamma="scale"`` stands for
        1 / (features × the variance of X), and ``"auto"`` for 1 / features.
    fit_intercept
        Whether to add a constant, whose prior is flat.
    prune
        Whether to keep only the vectors or features that are significant.
    tol, max_iter
        The ``tol`` and ``max_steps`` of `Newton`.

    Attributes
    ----------
    relevance_
        The indices of the training samples, or of the features, that any target uses.
    relevance_vectors_, dual_coef_
        Those samples and their weights, if there is a kernel.
    coef_
        The weight of every feature, if the kernel is ``None`` or ``"linear"``.
    intercept_, noise_, n_iter_
        ``noise_`` is the variance of the noise in a sample of average weight. For two-dimensional
        targets, these and the weights have a leading axis of targets.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsbl.regression import RVR
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((30, 20))
    >>> model = RVR(kernel=None, prune=True).fit(X, 3 * X[:, 7] + rng.normal(5, 0.1, 30))
    >>> model.relevance_.tolist(), round(float(model.coef_[7]), 1), round(model.intercept_, 1)
    ([7], 3.0, 5.0)
    """

    def __init__(
        self,
        kernel: str | Callable | None = "rbf",
        *,
        gamma: str | float = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        fit_intercept: bool = True,
        prune: bool = False,
        tol: float = 1e-3,
        max_iter: int = 500,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.fit_intercept = fit_intercept
        self.prune = prune
        self.tol = tol
        self.max_iter = max_iter

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "RVR":
        """Fit targets of shape (samples,) or (samples, targets).

        A sample's noise variance is inversely proportional to its weight, and a weight of 0 leaves
        it out. Repeating a sample is the same as multiplying its weight.
        """
        self._check_parameters()
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=np.float64, multi_output=True, y_numeric=True
        )
        X, y = _dense(X), _dense(y).astype(np.float64)
        if self.kernel == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"a precomputed kernel must be square, not of shape {X.shape}")
        targets = y.reshape(len(y), -1)
        samples, weights, distinct = _merged(X, targets, _check_weights(sample_weight, len(X)))
        self._gamma = self._kernel_gamma(X[samples], weights)

        candidates = np.arange(X.shape[1]) if self.kernel is None else distinct
        dictionary = self._basis(
            X[samples], candidates, None if self.kernel is None else X[distinct]
        )
        solver = Newton(self.tol, self.max_iter)
        models = [
            fit_linear(dictionary, target, weights, self.fit_intercept, solver, bool(self.prune))
            for target in targets[samples].T
        ]

        self.relevance_ = np.unique(np.concatenate([candidates[model.used] for model in models]))
        self._models = [
            model._replace(used=np.searchsorted(self.relevance_, candidates[model.used]))
            for model in models
        ]
        self._is_one_target = y.ndim == 1
        self._publish(X)
        return self

    def _publish(self, X: np.ndarray) -> None:
        """Set the fitted attributes, and remove those of an earlier fit with another kernel."""

        def shaped(values: Any) -> Any:
            values = np.asarray(values)
            if not self._is_one_target:
                return values
            return values[0].item() if values.ndim == 1 else values[0]

        for name in ("coef_", "dual_coef_", "relevance_vectors_"):
            self.__dict__.pop(name, None)
        weights = np.zeros((len(self._models), len(self.relevance_)))
        for row, model in zip(weights, self._models, strict=True):
            row[model.used] = model.mean
        if self.kernel is None:
            every = np.zeros((len(weights), X.shape[1]))
            every[:, self.relevance_] = weights
            self.coef_ = shaped(every)
        else:
            self.relevance_vectors_, self.dual_coef_ = X[self.relevance_], shaped(weights)
        if self.kernel == "linear":
            self.coef_ = self.dual_coef_ @ self.relevance_vectors_
        self.intercept_ = shaped([each.offset - each.centre @ each.mean for each in self._models])
        self.noise_ = shaped([model.noise for model in self._models])
        self.n_iter_ = shaped([max(model.steps, 1) for model in self._models])

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, and if asked the standard deviation of a new, noisy target."""
        check_is_fitted(self)
        X = _dense(validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False))
        basis = self._basis(X, self.relevance_, getattr(self, "relevance_vectors_", None))
        results = np.stack([model.predict(basis) for model in self._models], axis=-1)
        mean, deviation = results[..., 0] if self._is_one_target else results
        return (mean, deviation) if return_std else mean

    def _check_parameters(self) -> None:
        names = ["precomputed", *kernel_metrics()]
        if not (self.kernel is None or callable(self.kernel) or self.kernel in names):
            raise ValueError(f"kernel must be None, a function or in {names}, not {self.kernel!r}")
        is_width = isinstance(self.gamma, Real) and 0 <= float(self.gamma) < np.inf
        if not (is_width or self.gamma in ("scale", "auto")):
            raise ValueError(
                f"gamma must be 'scale', 'auto' or a non-negative number, not {self.gamma!r}"
            )
        check_scalar(self.degree, "degree", Integral, min_val=0)
        check_scalar(self.coef0, "coef0", Real)
        check_scalar(self.tol, "tol", Real, min_val=0)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=0)
        for name in ("fit_intercept", "prune"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def _kernel_gamma(self, X: np.ndarray, weights: np.ndarray) -> float:
        if not isinstance(self.gamma, str):
            return float(self.gamma)
        if self.gamma == "auto" or self.kernel in (None, "precomputed"):
            return 1 / X.shape[1]
        mean = np.average(X.mean(axis=1), weights=weights)
        variance = np.average(((X - mean) ** 2).mean(axis=1), weights=weights)
        return 1 / (X.shape[1] * variance) if variance > 0 else 1.0

    def _basis(self, X: np.ndarray, chosen: np.ndarray, vectors: Any) -> np.ndarray:
        """The chosen features of some samples, or their kernels with the chosen ``vectors``."""
        if self.kernel in (None, "precomputed") or not len(chosen):
            return X[:, chosen]
        if callable(self.kernel):
            basis = _dense(self.kernel(X, vectors))
            if basis.shape != (shape := (len(X), len(vectors))):
                raise ValueError(f"kernel must give a matrix of shape {shape}, not {basis.shape}")
            return check_array(basis, dtype=np.float64, input_name="kernel")
        if self.kernel == "rbf":
            # scikit-learn expands the squared distances, which loses digits far from the origin.
            X, vectors = X - vectors[0], vectors - vectors[0]
        options = {"gamma": self._gamma, "degree": self.degree, "coef0": self.coef0}
        return pairwise_kernels(X, vectors, self.kernel, filter_params=True, **options)


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if issparse(array) else np.asarray(array)


def _check_weights(weights: Any, samples: int) -> np.ndarray:
    if weights is None or isinstance(weights, Real):
        weights = np.full(samples, 1.0 if weights is None else weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (samples,):
        raise ValueError(f"sample_weight must have shape {(samples,)}, not {weights.shape}")
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must not be negative, and not every weight may be zero")
    return weights


def _merged(
    X: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The samples to fit, their weights, and the first sample at each distinct input.

    Exact copies of a sample, as a bootstrap makes, are one measurement. Taken for several, they
    would show no noise, and the model would pass through them. Sorting also makes order irrelevant.
    """
    (kept,) = np.nonzero(weights)
    _, distinct, inputs = np.unique(X[kept], axis=0, return_index=True, return_inverse=True)
    rows = np.column_stack([inputs, targets[kept]])
    _, first, copies = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    samples, weights = kept[first], np.bincount(copies.ravel(), weights[kept])
    # Where inputs recur with other targets too, copies are separate measurements that happen to
    # agree, as they do in a table of counts.
    are_counts = 2 * len(distinct) <= len(first) and np.all(weights % 1 == 0)
    if are_counts and weights.sum() * max(len(distinct), X.shape[1]) <= _MOST_ENTRIES:
        samples, weights = samples.repeat(weights.astype(int)), np.ones(int(weights.sum()))
    return samples, weights / weights.mean(), kept[distinct]
