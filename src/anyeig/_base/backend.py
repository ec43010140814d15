"""What the core asks of an array library, and how it finds the adapter that answers."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

Array: TypeAlias = Any
Arrays: TypeAlias = tuple[Array, ...]
Shape: TypeAlias = tuple[int, ...]


class Shaped(Protocol):
    """What the arrays of every library have in common."""

    @property
    def shape(self) -> Any: ...


# Public signatures take `ArrayT | Nested`: results have the type of an array, and Any for a list.
Nested: TypeAlias = list[Any] | tuple[Any, ...]
if TYPE_CHECKING:
    import typing_extensions

    ArrayT = typing_extensions.TypeVar("ArrayT", bound=Shaped, default=Any)
else:
    ArrayT = TypeVar("ArrayT")


class Rule(Protocol):
    """A function together with its derivatives, which `Backend.apply` binds to autodiff.

    Any input, output, tangent or cotangent may be None; a tangent or cotangent of None is zero.
    Inputs have the same number of leading batch axes, which broadcast, so that an adapter can
    vectorise a rule by adding one more. `jvp` and `vjp` are themselves differentiable.
    A rule that is a named tuple of Python constants can also be compiled.
    """

    def forward(self, backend: "Backend", *inputs: Array) -> Arrays:
        """Return the outputs. No derivative is recorded here."""

    def jvp(self, backend: "Backend", inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        """Return one tangent for each output."""

    def vjp(
        self, backend: "Backend", inputs: Arrays, outputs: Arrays, cotangents: Arrays
    ) -> Arrays:
        """Return one cotangent for each input, not yet summed over its broadcast axes."""


def unrecorded(rule: Rule) -> Rule:
    """Return the form of a rule to use where its inputs are tracked, but not differentiated."""
    return rule.unrecorded() if hasattr(rule, "unrecorded") else rule


class Backend(Protocol):
    """An array library as the core sees it. Adapters derive from `GenericBackend`."""

    name: str
    xp: Any

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return `function(*args, **kwargs)`, for a public function of dense matrices."""

    def plan(
        self, function: Callable[..., Any], keywords: list[str], arguments: tuple[Any, ...]
    ) -> Callable[..., Any]:
        """Return `call`, or something faster for the arguments that share these signatures.

        `keywords` names the last of them.
        """

    # Autodiff

    def apply(self, rule: Rule, *inputs: Array) -> Arrays:
        """Return `rule.forward(*inputs)`, differentiated by the rule."""

    def detach(self, x: Array) -> Array:
        """Return `x` as a constant for autodiff."""

    def slope(self, f: Callable[[Array], Array]) -> Callable[[Array], Array] | None:
        """Return the derivative of an elementwise `f`, or None in a library with no autodiff."""

    # Primitives

    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        """Solve finite Hermitian matrices: ascending values, NaN where there is no convergence."""

    def cholesky(self, b: Array) -> Array:
        """Return the lower factor of finite Hermitian matrices, with NaN where none exists."""

    def invert_upper(self, u: Array) -> Array:
        """Invert upper triangular matrices whose diagonal is positive."""

    def accelerate(self, primitive: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        """Return `primitive(self, *arrays, **options)`, from a kernel where that is faster."""

    def offload(self, job: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        """Return `job(backend, *arrays, **options)`, in a backend that suits many small steps."""

    def branch(self, needed: Array, work: Callable[[], Arrays], idle: Arrays) -> Arrays:
        """Return `work()`. A compiled program may return `idle` instead if `needed` is false."""

    def repeat(self, step: Callable[..., Arrays], *state: Array) -> Arrays:
        """Replace the state by `step(*state)` while any entry of its first array is true.

        A step that is not needed does no harm. A library that cannot look may stop early.
        """

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        """Name the route that solves a stack of this shape, and give the reason."""

    def exact_arithmetic(self) -> AbstractContextManager[Any]:
        """Return a context in which precision is not lowered and NaN passes without warnings."""

    # Facts

    def asarray(self, x: Array) -> Array:
        """Return `x` as an array that `xp` can use, or say why it is not a dense one."""

    def signature(self, x: Array) -> Hashable | None:
        """Return all that is known of `x` but its entries, to key plans; None to plan afresh."""

    def is_readable(self, x: Array) -> bool:
        """Tell whether the values of `x` can steer Python code: not so under a trace."""

    def is_on_host(self, x: Array) -> bool:
        """Tell whether `x` is readable without waiting for another device."""

    def is_tracked(self, *arrays: Array) -> bool:
        """Tell whether a derivative may be asked of anything computed from these arrays."""

    def has_room(self, size: int, like: Array) -> bool:
        """Tell whether `size` bytes could be allocated beside `like`, without using them."""


def device(x: Array) -> Any:
    """Return the device of an array; None for a tracer, or in a library that names none."""
    return getattr(x, "device", None)


# The module that knows which adapter serves which array type. `anyeig/__init__.py` sets this, so
# that no import leads from here to an adapter.
table: Any = None


def backend_of(x: object) -> Backend | None:
    """Return the adapter for an array, or None for a list, a Python number or None."""
    if x is None or isinstance(x, (list, tuple, int, float, complex)):
        return None
    return table.adapter(x)


def is_container(x: object) -> bool:
    """Tell whether `x` holds NumPy's values under labels or a mask, as a DataFrame does."""
    return table.containers.is_container(x)


def unwrapped(x: Any) -> Any:
    """Replace a container, or each in a nested list, by its values, with NaN for missing ones."""
    return table.containers.unwrapped(x)


def default_backend() -> Backend:
    """Return NumPy's adapter."""
    return table.default()


def products() -> Any:
    """Return the module for sparse matrices and block products."""
    return table.sparse()
