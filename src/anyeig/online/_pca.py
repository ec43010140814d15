"""Principal components of a stream of row batches."""

import math
from typing import Any, Generic, NamedTuple, Self

from anyeig._base.backend import Array, ArrayT, Nested, Shape, Shaped, products
from anyeig._base.errors import Cause
from anyeig._base.inputs import as_operands
from anyeig._base.matrix import adjoint, select
from anyeig._base.options import whole_number
from anyeig._dense.phase import fix_phase
from anyeig._krylov.operators import Coordinates
from anyeig.online._moments import (
    Moments,
    add_rows,
    combine,
    no_rows,
    principal_axes,
    rows_per_fold,
)
from anyeig.online._rows import Batch, centred, joined, stored
from anyeig.online._space import STATE_VERSION, Space, as_positive, check_version
from anyeig.online._sparse import Sparse
from anyeig.online._whitening import deviations


class _Fit(NamedTuple):
    """What the attributes report: the stream so far, with the rows that wait included."""

    moments: Moments
    scatter: Array  # along each axis
    axes: Array  # in rows

    @property
    def variances(self) -> Array:
        return self.scatter / (self.moments.degrees_of_freedom or 1.0)  # one row has none


class StreamingPCA(Generic[ArrayT]):
    """The leading principal components of a stream of row batches, in O(nk) memory.

    Parameters
    ----------
    n_components : int
        The number k of components, at most the number n of columns.
    half_life : float, optional
        Forget the past: the weight of a row halves with every `half_life` rows that follow it,
        however they are batched. By default all rows count equally.

    Attributes
    ----------
    components_ : array, shape (k, n)
        Orthonormal rows, by decreasing variance.
    explained_variance_, explained_variance_ratio_ : array, shape (k,)
        The variance along each component, and its share of the total. Where the stream is
        sketched they can be low, by what the sketch dropped.
    mean_ : array, shape (n,)
    n_samples_seen_ : int

    Notes
    -----
    The first batch sets the library, device and precision of the attributes. Reading them never
    changes later results. No derivative is recorded through a fit.

    Examples
    --------
    >>> from anyeig.online import StreamingPCA
    >>> pca = StreamingPCA(1).partial_fit([[3.0, 4.0]]).partial_fit([[0.0, 0.0], [-3.0, -4.0]])
    >>> pca.components_.round(3), pca.explained_variance_.round(3)
    (array([[0.6, 0.8]]), array([25.]))
    """

    def __init__(self, n_components: int, *, half_life: float | None = None) -> None:
        self._k = whole_number("n_components", n_components, 1)
        self._half_life = None if half_life is None else as_positive("half_life", half_life)
        if self._half_life is not None and self._half_life < 1:
            raise ValueError(f"half_life is a number of rows, at least 1; got {half_life!r}")
        self._seen = 0
        self._started: tuple[Space, Moments] | None = None
        self._waiting: list[Batch] = []
        self._waiting_rows = 0
        self._cached: _Fit | None = None

    def partial_fit(self, x: Shaped | Nested, y: object = None) -> Self:
        """Take in a batch of rows. A batch that is refused leaves the fit as it was.

        Parameters
        ----------
        x : array or sparse matrix, shape (rows, n)
            Any number of rows.
        y : ignored
            For callers written against scikit-learn.

        Returns
        -------
        StreamingPCA
            This object.
        """
        x = products().entries(x)
        space, moments = self._started or self._start(x)
        with space.backend.exact_arithmetic():
            rows = _accept(space, "x", x, moments.mean.shape[0])
            values = space.backend.detach(stored(rows))
            rows = rows.with_values(values) if isinstance(rows, Sparse) else values
            count = rows.shape[0]
            if count == 0:
                return self
            self._check_range(space, moments, values)
            if self._waiting_rows + count < rows_per_fold(rows.shape[1], self._k):
                # A copy, because the caller may refill its buffer. Sparse rows are one already.
                own = rows if isinstance(rows, Sparse) else space.xp.asarray(rows, copy=True)
                self._waiting = [*self._waiting, own]
                self._waiting_rows += count
            else:
                moments = self._add(space, moments, [*self._waiting, rows])
                self._waiting, self._waiting_rows = [], 0
        self._started, self._cached = (space, moments), None
        self._seen += count
        return self

    def merge(self, other: "StreamingPCA[ArrayT]") -> Self:
        """Take in the rows that another fit has seen, each with its present weight.

        Parameters
        ----------
        other : StreamingPCA
            A fit with the same options, columns, library and device. It is not changed.

        Returns
        -------
        StreamingPCA
            This object.
        """
        if not isinstance(other, StreamingPCA):
            raise TypeError(f"other must be a StreamingPCA; got {type(other).__name__}")
        if (other._k, other._half_life) != (self._k, self._half_life):
            raise ValueError(f"cannot merge {other!r} into {self!r}: their options differ")
        if other._started is None:
            return self
        if self._started is None:
            self.__setstate__(other.__getstate__())
            return self
        space = self._space
        with space.backend.exact_arithmetic():
            ours, theirs = self._settled(), other._settled()
            _check_columns("other", theirs.spread.shape, ours.mean.shape[0])
            mean, spread = space.accept("other", theirs.mean), space.accept("other", theirs.spread)
            merged = combine(space, ours, theirs._replace(mean=mean, spread=spread), self._k)
        self._started, self._cached = (space, merged), None
        self._waiting, self._waiting_rows = [], 0
        self._seen += other._seen
        return self

    def transform(self, x: Shaped | Nested, *, whiten: bool = False) -> ArrayT:
        """Return the scores `(x - mean_) @ components_ᴴ`, shape (rows, k), of rows `x`.

        `whiten` divides them by the roots of `explained_variance_`. A component whose variance is
        rounding error then scores 0.
        """
        space, fit = self._space, self._fit
        with space.backend.exact_arithmetic():
            rows = self._rows_to_map("x", products().entries(x), fit.axes.shape[1])
            moved, _ = centred(space.xp, rows, fit.moments.mean)
            scores = moved.times(adjoint(space.xp, fit.axes))
            if whiten:
                scales = self._deviations()
                scores = scores / select(space.xp, scales > 0, scales, math.inf)
            return space.export(scores)

    def inverse_transform(self, scores: ArrayT | Nested, *, whiten: bool = False) -> ArrayT:
        """Return the rows `scores @ components_ + mean_`, shape (rows, n), undoing `whiten`."""
        space, fit = self._space, self._fit
        with space.backend.exact_arithmetic():
            rows = self._rows_to_map("scores", scores, self._k)
            rows = rows * self._deviations() if whiten else rows
            return space.export(rows @ fit.axes + fit.moments.mean)

    @property
    def n_components(self) -> int:
        return self._k

    @property
    def half_life(self) -> float | None:
        return self._half_life

    @property
    def n_samples_seen_(self) -> int:
        return self._seen

    @property
    def components_(self) -> ArrayT:
        return self._space.export(self._fit.axes)

    @property
    def mean_(self) -> ArrayT:
        return self._space.export(self._fit.moments.mean)

    @property
    def explained_variance_(self) -> ArrayT:
        space, variances = self._space, self._fit.variances
        limits, largest = space.xp.finfo(space.like.dtype), float(variances[0])
        # With forgetting, the variance of a stream that has gone quiet rightly fades to zero.
        is_tiny = self._half_life is None and 0 < largest < float(limits.smallest_normal)
        if largest > float(limits.max) or is_tiny:
            raise (Cause.OVERFLOW if largest > 1 else Cause.UNDERFLOW).error(
                "a variance",
                message=f"of {largest:.1e} is outside the range of {space.like.dtype}. Rescale "
                "the stream, or use explained_variance_ratio_.",
            )
        return space.export(variances)

    @property
    def explained_variance_ratio_(self) -> ArrayT:
        return self._space.export(self._fit.scatter / (self._fit.moments.trace or 1.0))

    def __repr__(self) -> str:
        return f"StreamingPCA({self._k}, half_life={self._half_life})"

    def __getstate__(self) -> dict[str, Any]:
        space, moments = self._started or (None, None)
        return {
            "version": STATE_VERSION,
            "n_components": self._k,
            "half_life": self._half_life,
            "n_samples_seen": self._seen,
            "like": None if space is None else space.like,
            "moments": None if moments is None else moments._asdict(),
            "waiting": [tuple(x.entries) if isinstance(x, Sparse) else x for x in self._waiting],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        StreamingPCA.__init__(self, state["n_components"], half_life=state["half_life"])
        self._seen = state["n_samples_seen"]
        if state["moments"] is not None:
            self._started = Space(state["like"]), Moments(**state["moments"])
        self._waiting = [
            Sparse(self._space.backend, Coordinates(*rows)) if isinstance(rows, tuple) else rows
            for rows in state["waiting"]
        ]
        self._waiting_rows = sum(rows.shape[0] for rows in self._waiting)

    def _start(self, x: Any) -> tuple[Space, Moments]:
        is_sparse = isinstance(x, Coordinates)
        backend, (like,), _ = as_operands(x=x.values if is_sparse else x)
        if not backend.is_readable(like):
            raise TypeError(
                "x is lazy or traced, but a fit reads values. Pass computed batches, or fit each "
                "chunk where it is and merge the fits."
            )
        shape = x.shape if is_sparse else like.shape
        _check_columns("x", shape, None)
        n = shape[1]
        if n < self._k:
            raise ValueError(f"n_components is {self._k}, but x has only {n} columns")
        space = Space(like)
        return space, no_rows(space, n, self._k)

    def _check_range(self, space: Space, moments: Moments, rows: Array) -> None:
        size = space.checked_squared_norm("x", rows)
        floor = float(space.limits.smallest_normal) / float(space.limits.eps) ** 2
        if size < floor and moments.trace < floor and space.xp.any(rows != 0):
            raise Cause.UNDERFLOW.error("x")

    def _add(self, space: Space, moments: Moments, batches: list[Batch]) -> Moments:
        return add_rows(space, moments, joined(space.backend, batches), self._k, self._half_life)

    def _rows_to_map(self, name: str, x: Any, n: int) -> Any:
        space = self._space
        rows = _accept(space, name, x, n)
        space.checked_squared_norm(name, space.backend.detach(stored(rows)))
        return rows

    def _deviations(self) -> Array:
        fit = self._fit
        return deviations(self._space, fit.moments, fit.variances, fit.axes)

    def _require_rows(self) -> tuple[Space, Moments]:
        if self._started is None:
            raise AttributeError("this StreamingPCA has seen no rows yet: call partial_fit first")
        return self._started

    def _settled(self) -> Moments:
        """Return the moments with the waiting rows added, which go on waiting."""
        space, moments = self._require_rows()
        return self._add(space, moments, self._waiting) if self._waiting else moments

    @property
    def _space(self) -> Space:
        return self._require_rows()[0]

    @property
    def _fit(self) -> _Fit:
        if self._cached is None:
            space, xp = self._space, self._space.xp
            with space.backend.exact_arithmetic():
                moments = self._settled()
                scatter, axes = principal_axes(space, moments, self._k)
                self._cached = _Fit(moments, scatter, xp.matrix_transpose(fix_phase(xp, axes)))
        return self._cached


def _accept(space: Space, name: str, x: Any, n: int) -> Any:
    """Return rows in the working precision. Dense ones may share memory with `x`."""
    if not isinstance(x, Coordinates):
        rows = space.accept(name, x)
        _check_columns(name, rows.shape, n)
        return rows
    _check_columns(name, x.shape, n)
    return Sparse.merged(space.backend, x._replace(values=space.accept(name, x.values)))


def _check_columns(name: str, shape: Shape, n: int | None) -> None:
    if len(shape) != 2 or (n is not None and shape[1] != n):
        remedy = f" Pass a single row as {name}[None, :]." if len(shape) == 1 else ""
        raise ValueError(f"{name} must have shape (rows, {n or 'n'}); got {tuple(shape)}.{remedy}")
