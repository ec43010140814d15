"""Check a state-space model and its data, and bring them to standard shapes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from anyeig._base.backend import Array, Backend, backend_of
from anyeig._base.errors import Cause, Status, first_failure
from anyeig._base.inputs import as_operands, batch_shape, check_square, to_array
from anyeig._base.matrix import diagonal, epsilon, identity, is_complex, select
from anyeig._base.options import whole_number
from anyeig._dense.symmetry import asymmetry_tolerance, clean
from anyeig._filter.algebra import eye, outer, reciprocal

# A covariance may be this far from semidefinite, relative to its size. That admits
# single-precision rounding, and a finite-difference check of a definite one, but no typing mistake.
COVARIANCE_SLACK = 1e-4
MOST_CHECKED = 200_000  # entries of covariances at a time

MEAN, COVARIANCE = "initial[0]", "initial[1]"
MATRICES = "a", "c", "g", "q", "r", "b", "d"

ResultT = TypeVar("ResultT")


class PerStep(NamedTuple):
    """Marks a model matrix that varies in time.

    Attributes
    ----------
    matrices : array, shape (..., N, rows, columns)
        One for each step. A shape (N,) holds numbers, and (N, k) vectors. `a[t]`, `g[t]`, `b[t]`
        and `q[t]` take x[t] to x[t+1]; `c[t]`, `d[t]` and `r[t]` belong to y[t].
    """

    matrices: Any


class StateSpace(NamedTuple):
    """x[t+1] = A x[t] + B u[t] + G w[t] and y[t] = C x[t] + D u[t] + v[t], in double precision.

    Each matrix has time as its third axis from the end, of length 1 if it does not vary. What
    was not given is None.
    """

    backend: Backend
    dtype: Any  # of the results
    eps: float  # of A as it was given
    batch: tuple[int, ...]
    n_steps: int
    varying: frozenset[str]
    burn_in: int | None
    a: Array
    c: Array
    g: Array
    q: Array
    r: Array
    b: Array
    d: Array
    y: Array  # NaN where missing
    inputs: Array
    mean: Array  # of the first state, as a row
    covariance: Array

    def constant(self) -> "StateSpace":
        """Return the model without derivatives, for code that branches on its values."""
        arrays = self._arrays()
        if not all(map(self.backend.is_readable, arrays.values())):
            raise TypeError("fit_noise cannot run under vmap or a compiler. Pass y as a batch.")
        return self._replace(**{name: self.backend.detach(x) for name, x in arrays.items()})

    def part(self, span: slice) -> "StateSpace":
        """Return the models and series in a part of the first batch axis."""
        changes: dict[str, Any] = {"batch": (span.stop - span.start, *self.batch[1:])}
        for name, x in self._arrays().items():
            core = 3 if name in MATRICES else 2
            if x.ndim - core == len(self.batch) and x.shape[0] > 1:
                changes[name] = x[span, ...]
        return self._replace(**changes)

    def _arrays(self) -> dict[str, Array]:
        names = self._fields[self._fields.index("a") :]
        return {name: x for name in names if (x := getattr(self, name)) is not None}


def with_model(
    function: Callable[[StateSpace], ResultT],
    required: str,
    ambiguous: str,
    *,
    burn_in: int | None = None,
    initial: Any = None,
    n_steps: int = 0,
    **named: Any,
) -> tuple[Backend, ResultT]:
    """Return the backend, and `function` of the model in whichever of its matrices are named.

    The work is thousands of operations on small arrays. The adapter gets it in one piece, so that
    it can run it where those are cheap. A plain stack of N matrices is refused for `ambiguous`.
    """
    if burn_in is not None:
        burn_in = whole_number("burn_in", burn_in, 0)
    if initial is not None:
        if burn_in is not None:
            raise ValueError("initial and burn_in both set the first state. Pass only one.")
        if not isinstance(initial, tuple | list) or len(initial) != 2:
            raise TypeError(
                "initial must be a pair: the mean and the covariance of the first state"
            )
        named |= {MEAN: initial[0], COVARIANCE: initial[1]}
    varying = frozenset(name for name, x in named.items() if isinstance(x, PerStep))
    for name in varying - {*MATRICES}:
        raise TypeError(f"{name} cannot be PerStep, which is for the matrices of the model")
    named = {name: x.matrices if name in varying else x for name, x in named.items()}
    for name, x in named.items():
        if x is None and (name in (*required, *varying, MEAN, COVARIANCE)):
            raise TypeError(f"{name} must be an array or a number; got None")
    named = {name: x for name, x in named.items() if x is not None}
    arrays = {name: x for name, x in named.items() if backend_of(x) is not None}
    backend = as_operands(**(arrays or named)).backend

    def whole(runner: Backend, *values: Array) -> ResultT:
        with runner.exact_arithmetic():
            given = named | dict(zip(arrays, values, strict=True))
            return function(_as_model(given, varying, ambiguous, burn_in, n_steps))

    return backend, backend.offload(whole, *arrays.values())


def refuse(
    backend: Backend, failed: Array, cause: Cause, subject: str, message: str | None = None
) -> None:
    """Raise for the first entry of the batch that has failed. Under a trace, do nothing."""
    index = first_failure(backend, failed)
    if index is not None:
        raise cause.error(subject, index, message)


def _as_model(
    named: dict[str, Any], varying: frozenset[str], ambiguous: str, burn_in: int | None, steps: int
) -> StateSpace:
    backend, arrays, _ = as_operands(**named)
    xp, given = backend.xp, dict(zip(named, arrays, strict=True))
    dtype = given["a"].dtype
    if is_complex(xp, given["a"]):
        raise TypeError("the model and its data must be real; got complex numbers")
    own_backend, (own_a,), _ = as_operands(a=named["a"])
    eps = epsilon(own_backend.xp, own_a)
    given = _in_double_precision(backend, named, given)
    model = {name: _as_matrix(xp, name, x, name in varying) for name, x in given.items()}
    unit = identity(xp, model["a"])
    for name, ones in (MEAN, xp.ones_like(unit[:1, :])), (COVARIANCE, unit):
        if name in given and given[name].ndim == 0:  # a number serves every state
            model[name] = model[name] * ones
    steps = model["y"].shape[-2] if "y" in model else steps
    _check_sizes(model, given, varying, steps)
    if "y" not in model or model["y"].ndim == 2:
        for name in sorted(model.keys() & {*ambiguous} - varying):
            _check_constant(name, model[name], steps, given.get("y"))
    batches = {name: tuple(x.shape[: -2 - (name in varying)]) for name, x in model.items()}
    batch = batch_shape(**batches)
    for name, x in model.items():
        bad = xp.any(xp.isinf(x) if name == "y" else ~xp.isfinite(x), axis=None)
        if backend.is_readable(bad) and bad:
            bad = xp.any(xp.isinf(x) if name == "y" else ~xp.isfinite(x), axis=(-2, -1))
            message = "is not finite. Only y may have gaps, marked by NaN."
            refuse(backend, bad, Cause.NOT_FINITE, name, message)
    for name in ("q", "r", COVARIANCE):
        if name in model and backend.is_readable(model[name]):
            _check_covariance(backend, name, backend.detach(model[name]), named[name])
    model |= {name: model[name][..., None, :, :] for name in model.keys() & {*MATRICES} - varying}
    fields = (model.get(name) for name in (*MATRICES, "y", "inputs", MEAN, COVARIANCE))
    return StateSpace(backend, dtype, eps, batch, steps, varying, burn_in, *fields)


def _in_double_precision(
    backend: Backend, named: dict[str, Any], given: dict[str, Array]
) -> dict[str, Array]:
    """The likelihood sums N terms and is compared to 1e-3, which single precision cannot do."""
    xp = backend.xp
    if xp.result_type(given["a"].dtype, xp.float64) != xp.float64:
        raise TypeError(
            f"anyeig.kalman computes in float64, which {backend.name} does not provide here. "
            'In JAX, call jax.config.update("jax_enable_x64", True) first.'
        )
    if given["a"].dtype == xp.float64:
        return given
    # Input is read again: rounded to single precision, a pole may have left the unit circle.
    return {
        name: xp.astype(backend.asarray(named[name]), xp.float64, copy=False)
        if backend_of(named[name]) is not None
        else to_array(backend, name, named[name], x, xp.float64)
        for name, x in given.items()
    }


def _as_matrix(xp: Any, name: str, x: Array, varies: bool) -> Array:
    """Promote numbers and vectors to matrices."""
    if 0 in x.shape[-1 - (name != MEAN) :]:
        raise ValueError(f"{name} is empty: its shape is {tuple(x.shape)}")
    if x.ndim == 0 and varies:
        raise ValueError(f"{name} is PerStep, so it needs one entry for each step; got a number")
    if x.ndim == varies:
        return x[..., None, None]
    if name == MEAN:
        return x[..., None, :]
    if x.ndim > 1 + varies:
        return x
    if name in ("q", "r", COVARIANCE):
        return x[..., None] * eye(xp, x, x.shape[-1])
    return x[..., None, :] if name in ("a", "c") else x[..., None]


def _check_sizes(
    model: dict[str, Array], given: dict[str, Array], varying: frozenset[str], steps: int
) -> None:
    if ("inputs" in model) != ("b" in model or "d" in model):
        raise ValueError("inputs must come with b or d, the matrices that they act through")
    check_square("a", model["a"])
    n, p = model["a"].shape[-1], model["c"].shape[-2]
    noises = model["g"].shape[-1] if "g" in model else n
    m = model["inputs"].shape[-1] if "inputs" in model else 0
    expected = {
        "c": ((p, n), f"(..., p, {n}), with a column for each state"),
        "y": ((steps, p), f"(..., N, {p}), with a column for each row of c"),
        "g": ((n, noises), f"(..., {n}, m), with a row for each state"),
        "q": ((noises, noises), f"(..., {noises}, {noises})"),
        "r": ((p, p), f"(..., {p}, {p})"),
        "inputs": ((steps, m), f"(..., {steps}, m), with a row for each row of y"),
        "b": ((n, m), f"(..., {n}, {m}): states by inputs"),
        "d": ((p, m), f"(..., {p}, {m}): outputs by inputs"),
        MEAN: ((1, n), f"(..., {n}): the mean of each state"),
        COVARIANCE: ((n, n), f"(..., {n}, {n})"),
    }
    for name, (shape, description) in expected.items():
        if name in model and tuple(model[name].shape[-2:]) != shape:
            found = tuple(given[name].shape)
            may_vary = name in {*MATRICES} - varying and found[:1] == (steps,)
            hint = f". If it varies in time, pass kalman.PerStep({name})." if may_vary else ""
            raise ValueError(f"{name} must have shape {description}; got {found}{hint}")
    for name in sorted(varying):
        if model[name].shape[-3] != steps:
            raise ValueError(
                f"{name} is PerStep, so it needs one matrix for each of the {steps} steps; got "
                f"shape {tuple(given[name].shape)}. After N − 1 intervals, repeat the last."
            )


def _check_constant(name: str, x: Array, n_steps: int, y: Array | None) -> None:
    """Refuse a stack that may be meant to vary in time."""
    if x.ndim > 2 and x.shape[-3] == n_steps > 1:
        batched = f"{name}[:, None]" if y is None else "y[None]"
        if y is not None and y.ndim < 2:
            batched = "y[None, :, None] (y[None] of a column)"
        raise ValueError(
            f"{name} of shape {tuple(x.shape)} is ambiguous: it could hold one matrix for each of "
            f"the {n_steps} steps, or a batch of {n_steps} models. For the first, pass "
            f"kalman.PerStep({name}). To ask for a batch, pass {batched}."
        )


def _check_covariance(backend: Backend, name: str, x: Array, original: Any) -> None:
    xp, order, count = backend.xp, x.shape[-1], math.prod(x.shape[:-2])
    stack, together = xp.reshape(x, (count, order, order)), max(1, MOST_CHECKED // order**2)
    eps = as_operands(x=original).input_eps if backend_of(original) else 0.0
    tolerance = asymmetry_tolerance(eps, symmetrize=False)
    verdicts = [
        _judge(backend, stack[i : min(i + together, count), ...], tolerance)
        for i in range(0, count, together)
    ]
    failures = (
        (Cause.NOT_SYMMETRIC, None),
        (Cause.NOT_SEMIDEFINITE, "is not positive semidefinite, so it is not a covariance matrix."),
    )
    for parts, (cause, message) in zip(zip(*verdicts, strict=True), failures, strict=False):
        refuse(backend, xp.reshape(xp.concat(parts), x.shape[:-2]), cause, name, message)


def _judge(backend: Backend, x: Array, tolerance: float | None) -> tuple[Array, Array]:
    """Tell which matrices are not symmetric, and which are not semidefinite."""
    xp = backend.xp
    plain, status = clean(backend, x, None, tolerance)
    # Each variable is judged in its own units, unless its variance is next to nothing.
    variances = xp.abs(diagonal(xp, plain))
    scale = xp.sqrt(variances + COVARIANCE_SLACK * xp.max(variances, axis=-1, keepdims=True))
    plain = plain * outer(reciprocal(xp, scale)) + COVARIANCE_SLACK * identity(xp, x)
    last = backend.cholesky(select(xp, xp.isfinite(plain), plain, -1.0))[..., -1, -1]
    return status != Status.OK, ~xp.isfinite(last)
