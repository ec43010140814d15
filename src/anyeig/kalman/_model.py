"""Check a state-space model and its data, and bring them to standard shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from anyeig._base.backend import Array, Backend, backend_of
from anyeig._base.errors import Cause, Status, first_failure
from anyeig._base.inputs import as_operands, batch_shape, check_square, to_array
from anyeig._base.matrix import diagonal, epsilon, hermitian_part, identity, is_complex, select
from anyeig._base.options import whole_number
from anyeig._dense.symmetry import asymmetry_tolerance, clean
from anyeig.kalman._algebra import eye, stability

# A covariance may be this far from semidefinite, relative to its size. That admits
# single-precision rounding, and a finite-difference check of a definite one, but no typing mistake.
COVARIANCE_SLACK = 1e-4

ResultT = TypeVar("ResultT")


class StateSpace(NamedTuple):
    """x[t+1] = A x[t] + drive[t] + G w[t] and y[t] = C x[t] + v[t], in double precision."""

    backend: Backend
    dtype: Any  # of the results
    eps: float  # of A as it was given
    batch: tuple[int, ...]
    burn_in: int | None
    a: Array
    c: Array
    g: Array
    q: Array  # this and the rest are None where a call has no use for them
    r: Array
    y: Array  # less the inputs' direct effect, and zero where missing
    observed: Array  # None if nothing is missing
    drive: Array

    def start(self) -> tuple[Array, int]:
        """Tell where the first state has a covariance, and how many terms of `gramian` make it."""
        if self.burn_in is None:
            return stability(self.backend, self.a, self.eps)
        xp = self.backend.xp
        return xp.ones_like(self.a[..., 0, 0], dtype=xp.bool), self.burn_in

    def constant(self) -> "StateSpace":
        """Return the model without derivatives, for code that branches on its values."""
        arrays = {name: getattr(self, name) for name in ("a", "c", "g", "y", "drive")}
        arrays = {name: x for name, x in arrays.items() if x is not None}
        if not all(map(self.backend.is_readable, arrays.values())):
            raise TypeError("fit_noise cannot run under vmap or a compiler. Pass y as a batch.")
        return self._replace(**{name: self.backend.detach(x) for name, x in arrays.items()})


def with_model(
    function: Callable[[StateSpace], ResultT], burn_in: int | None = None, **named: Any
) -> tuple[Backend, ResultT]:
    """Return the backend, and `function` of the model in whichever of its matrices are named.

    The work is thousands of operations on small arrays. The adapter gets it in one piece, so that
    it can run it where those are cheap.
    """
    if burn_in is not None:
        burn_in = whole_number("burn_in", burn_in, 0)
    backend = as_operands(**named).backend
    arrays = {name: x for name, x in named.items() if backend_of(x) is not None}

    def whole(runner: Backend, *values: Array) -> ResultT:
        with runner.exact_arithmetic():
            return function(_as_model(named | dict(zip(arrays, values, strict=True)), burn_in))

    return backend, backend.offload(whole, *arrays.values())


def refuse(
    backend: Backend, failed: Array, cause: Cause, subject: str, message: str | None = None
) -> None:
    """Raise for the first entry of the batch that has failed. Under a trace, do nothing."""
    index = first_failure(backend, failed)
    if index is not None:
        raise cause.error(subject, index, message)


def _as_model(named: dict[str, Any], burn_in: int | None) -> StateSpace:
    """Check whichever of y, a, c, q, r, g, inputs, b and d are given."""
    backend, arrays, _ = as_operands(**named)
    xp = backend.xp
    given = {name: x for name, x in zip(named, arrays, strict=True) if x is not None}
    for name in named.keys() - given.keys() - {"g", "inputs", "b", "d"}:
        raise TypeError(f"{name} must be an array or a number; got None")
    dtype = given["a"].dtype
    if is_complex(xp, given["a"]):
        raise TypeError("the model and its data must be real; got complex numbers")
    own_backend, (own_a,), _ = as_operands(a=named["a"])
    eps = epsilon(own_backend.xp, own_a)
    given = _as_matrices(xp, _in_double_precision(backend, named, given))
    batch = batch_shape(**{name: tuple(x.shape[:-2]) for name, x in given.items()})
    for name, x in given.items():
        bad = xp.any(xp.isinf(x) if name == "y" else ~xp.isfinite(x), axis=(-2, -1))
        message = "is not finite. Only y may have gaps, marked by NaN."
        refuse(backend, bad, Cause.NOT_FINITE, name, message)
    q, r = (
        _as_covariance(backend, name, given[name], named[name]) if name in given else None
        for name in "qr"
    )
    a, y, observed = given["a"], given.get("y"), None
    if "d" in given:
        y = y - given["inputs"] @ given["d"].mT
    if y is not None:
        missing = xp.isnan(y)
        if not backend.is_readable(missing) or xp.any(missing):
            y, observed = select(xp, ~missing, y), ~missing
    drive = given["inputs"] @ given["b"].mT if "b" in given else None
    c, g = given["c"], given["g"] if "g" in given else identity(xp, a)
    return StateSpace(backend, dtype, eps, batch, burn_in, a, c, g, q, r, y, observed, drive)


def check_constant(name: str, x: Array | None, n_steps: int, batched: str) -> None:
    """Refuse a stack that may be meant to vary in time. `batched` is how to say that it is not."""
    if x is not None and x.ndim > 2 and x.shape[-3] == n_steps > 1:
        raise ValueError(
            f"{name} of shape {tuple(x.shape)} is ambiguous: it could hold one matrix for each of "
            f"the {n_steps} steps, or a batch of {n_steps} models. Matrices that vary in time are "
            f"not supported. To ask for a batch, pass {batched}."
        )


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
    # Input is read again: rounded to single precision, a pole may have left the unit circle.
    return {
        name: xp.astype(backend.asarray(named[name]), xp.float64, copy=False)
        if backend_of(named[name]) is not None
        else to_array(backend, name, named[name], x, xp.float64)
        for name, x in given.items()
    }


def _as_matrices(xp: Any, given: dict[str, Array]) -> dict[str, Array]:
    """Promote numbers and vectors to matrices, and check that the sizes fit together."""
    if ("inputs" in given) != ("b" in given or "d" in given):
        raise ValueError("inputs must come with b or d, the matrices that they act through")
    result = {}
    for name, x in given.items():
        if x.ndim == 1 and name in ("q", "r"):
            x = x * eye(xp, x, x.shape[0])
        elif x.ndim < 2:
            x = xp.reshape(x, (1, -1) if name in ("a", "c") else (-1, 1))
        if 0 in x.shape[-2:]:
            raise ValueError(f"{name} is empty: its shape is {tuple(given[name].shape)}")
        result[name] = x
    check_square("a", result["a"])
    n, p = result["a"].shape[-1], result["c"].shape[-2]
    noises = result["g"].shape[-1] if "g" in result else n
    m = result["inputs"].shape[-1] if "inputs" in result else 0
    steps = result["y"].shape[-2] if "y" in result else 0
    expected = {
        "c": ((p, n), f"(..., p, {n}), with a column for each state"),
        "y": ((steps, p), f"(..., N, {p}), with a column for each row of c"),
        "g": ((n, noises), f"(..., {n}, m), with a row for each state"),
        "q": ((noises, noises), f"(..., {noises}, {noises})"),
        "r": ((p, p), f"(..., {p}, {p})"),
        "inputs": ((steps, m), f"(..., {steps}, m), with a row for each row of y"),
        "b": ((n, m), f"(..., {n}, {m}): states by inputs"),
        "d": ((p, m), f"(..., {p}, {m}): outputs by inputs"),
    }
    for name, (shape, description) in expected.items():
        if name in result and tuple(result[name].shape[-2:]) != shape:
            raise ValueError(
                f"{name} must have shape {description}; got {tuple(given[name].shape)}"
            )
    if "y" in result and result["y"].ndim == 2:
        batched = "y[None]" if given["y"].ndim == 2 else "y[None, :, None] (y[None] of a column)"
        for name in "acgbd":
            check_constant(name, result.get(name), steps, batched)
    return result


def _as_covariance(backend: Backend, name: str, x: Array, original: Any) -> Array:
    xp = backend.xp
    if backend.is_readable(x):
        tolerance = asymmetry_tolerance(as_operands(x=original).input_eps, symmetrize=False)
        plain, status = clean(backend, backend.detach(x), None, tolerance)
        # Each variable is judged in its own units, unless its variance is next to nothing.
        variances = xp.abs(diagonal(xp, plain))
        scale = xp.sqrt(variances + COVARIANCE_SLACK * xp.max(variances, axis=-1, keepdims=True))
        scale = select(xp, scale > 0, scale, 1.0)
        plain = plain / scale[..., None, :] / scale[..., None]
        lowest = backend.eigh(plain, vectors=False)[0][..., 0]
        refuse(backend, status != Status.OK, Cause.NOT_SYMMETRIC, name)
        message = "is not positive semidefinite, so it is not a covariance matrix."
        refuse(backend, lowest < -COVARIANCE_SLACK, Cause.NOT_SEMIDEFINITE, name, message)
    return hermitian_part(xp, x)
