"""Estimators for scikit-learn, which the extra `sklearn` installs."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_scalar, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from anyeig import online
from anyeig._base.backend import Array, unwrapped
from anyeig._base.options import whole_number

__all__ = ["StreamingPCA"]

# A default batch has so many rows for each column, as in IncrementalPCA, or else so many entries:
# with fewer, the checks of a call would take longer than its products.
_ROWS_PER_COLUMN = 5
_BATCH_ENTRIES = 2**22


def _from_stream(name: str) -> property:
    """Read an attribute only on request: the first read after an update costs a solve."""

    def read(self: "StreamingPCA") -> Any:
        check_is_fitted(self)
        return getattr(self.stream_, name)

    return property(read)


class StreamingPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """`anyeig.online.StreamingPCA` as a scikit-learn transformer, for dense or sparse rows.

    Parameters
    ----------
    n_components : int, optional
        By default, the rows or the columns of the first `X`, whichever are fewer.
    whiten : bool
        Scale the scores to unit variance. A component whose variance is rounding error scores 0.
    half_life : float, optional
        The weight of a row halves with every `half_life` rows that follow it.
    batch_size : int, optional
        How many rows of `X` are worked on at once, which bounds the memory. By default five for
        each column, or 2²² entries if that is more.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, mean_, n_samples_seen_
        Those of `stream_`.
    stream_ : anyeig.online.StreamingPCA
        The fit itself, into which others can be merged.
    n_components_, n_features_in_ : int
    feature_names_in_ : array of str
        Only if `X` named its columns.

    Examples
    --------
    >>> from anyeig.sklearn import StreamingPCA
    >>> pca = StreamingPCA(1, whiten=True)
    >>> pca.fit_transform([[3.0, 4.0], [-3.0, -4.0], [6.0, 8.0], [-6.0, -8.0]]).round(2).ravel()
    array([ 0.55, -0.55,  1.1 , -1.1 ])
    >>> pca.get_feature_names_out().tolist()
    ['streamingpca0']
    """

    components_ = _from_stream("components_")
    explained_variance_ = _from_stream("explained_variance_")
    explained_variance_ratio_ = _from_stream("explained_variance_ratio_")
    mean_ = _from_stream("mean_")
    n_samples_seen_ = _from_stream("n_samples_seen_")
    n_components_ = _n_features_out = _from_stream("n_components")

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        half_life: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.half_life = half_life
        self.batch_size = batch_size

    def fit(self, X: Any, y: object = None) -> Self:
        """Forget every earlier row, and take in those of `X`."""
        if self.__sklearn_is_fitted__():
            del self.stream_
        return self.partial_fit(X)

    def partial_fit(self, X: Any, y: object = None) -> Self:
        """Take in the rows of `X`, however few."""
        check_scalar(self.whiten, "whiten", (bool, np.bool_))
        is_first = not self.__sklearn_is_fitted__()
        rows = self._validated(X, reset=is_first)
        default = min(rows.shape) if is_first else self.n_components_
        k = default if self.n_components is None else self.n_components
        stream: online.StreamingPCA = online.StreamingPCA(k, half_life=self.half_life)
        if not is_first:
            if (k, stream.half_life) != (self.n_components_, self.stream_.half_life):
                raise ValueError("n_components or half_life changed in mid-stream. Call fit.")
            stream.merge(self.stream_)  # a copy, so that an error changes nothing
        for batch in self._batches(rows):
            stream.partial_fit(batch)
        self.stream_: online.StreamingPCA = stream
        return self

    def transform(self, X: Any) -> Array:
        """Return the scores of the rows of `X`."""
        check_is_fitted(self)
        batches = self._batches(self._validated(X, reset=False))
        return np.concatenate([self.stream_.transform(x, whiten=self.whiten) for x in batches])

    def inverse_transform(self, X: Any) -> Array:
        """Return the rows, in the span of the components, that have the scores `X`."""
        check_is_fitted(self)
        return self.stream_.inverse_transform(check_array(unwrapped(X)), whiten=self.whiten)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "stream_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validated(self, X: Any, reset: bool) -> Any:
        given = unwrapped(X) if np.ma.isMaskedArray(X) else X  # scikit-learn would drop the mask
        return validate_data(self, given, accept_sparse="csr", reset=reset)

    def _batches(self, rows: Any) -> Iterator[Any]:
        count, n = rows.shape
        default = max(_ROWS_PER_COLUMN * n, _BATCH_ENTRIES // n)
        size = default if self.batch_size is None else self.batch_size
        return (rows[part] for part in gen_batches(count, whole_number("batch_size", size, 1)))
