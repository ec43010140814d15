"""DataFrames, Series, DataArrays and masked arrays are read as their values, and a gap as NaN."""

import numpy as np
import pytest

import anyeig
from anyeig import LinAlgError, kalman
from anyeig.online import PerturbedLeader, StreamingPCA

pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")

A = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 6]])
B = np.array([[2.0, 0, 1], [0, 1, 0], [1, 0, 3]])
# Containers show these as attributes, where a Metric has its matrix and an array its device.
LABELS = ["b", "device", "c"]


def labelled(x):
    if x.ndim == 1:
        return pd.Series(x, index=[*LABELS, *range(len(x))][: len(x)])
    return pd.DataFrame(x, columns=LABELS[: x.shape[1]])


# Each of these marks the NaN of its argument in its own way.
CONTAINERS = {
    "pandas": labelled,
    "nullable": lambda x: labelled(x).astype("Float64"),
    "inferred": lambda x: labelled(x).convert_dtypes(),
    "objects": lambda x: labelled(np.where(np.isnan(x), pd.NA, x)),
    "xarray": lambda x: xr.DataArray(x, coords={"b": 7.0}),
    "masked": lambda x: np.ma.masked_array(np.nan_to_num(x, nan=1), np.isnan(x)),
    "list of masked": lambda x: list(CONTAINERS["masked"](x)),
}
every_container = pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)


def after_a_round(a):
    learner = PerturbedLeader(3, 5, scale=99.0)
    learner.update(a)
    return learner.predict()


CALLS = {
    "eigh": lambda a, b: anyeig.eigh(a, b).eigenvectors,
    "keywords": lambda a, b: anyeig.eigvalsh(b=b, a=a),
    "beside an array": lambda a, b: anyeig.eigvalsh(B, a),
    "eighb": lambda a, b: anyeig.eighb(a, b).eigenvalues,
    "factorize": lambda a, b: anyeig.eigvalsh(b, anyeig.factorize(a)),
    "pack": lambda a, b: anyeig.eigvalsh(anyeig.pack([a, b])[0]),
    "a batch in a list": lambda a, b: anyeig.eigvalsh([a, b]),
    "logm": lambda a, b: anyeig.logm(a),
    "projector": lambda a, b: anyeig.projector(a, 1, b=b),
    "density": lambda a, b: anyeig.density_matrix(a, b, n_electrons=2, kt=0.5).density,
    "tangent": lambda a, b: anyeig.eigh_jvp(a, a_dot=b)[1][0],
    "cotangent": lambda a, b: anyeig.matrix_function_vjp(a, anyeig.sqrtm)[1](b),
    "partial": lambda a, b: anyeig.partial_eigh(a, 1, b=b, v0=b).eigenvectors,
    "pca": lambda a, b: StreamingPCA(2).partial_fit(a).partial_fit(b).transform(a),
    "learner": lambda a, b: after_a_round(a),
}


@every_container
def test_every_function_reads_the_values(wrap):
    for name, call in CALLS.items():
        found = call(wrap(A), wrap(B))
        assert (type(found), found.dtype) == (np.ndarray, np.float64), name
        np.testing.assert_allclose(found, call(A, B), atol=1e-13, err_msg=name)
    assert anyeig.explain(wrap(A), wrap(B)) == anyeig.explain(A, B)


@pytest.mark.filterwarnings("error")
@every_container
def test_a_gap_in_a_matrix_is_refused(wrap):
    gapped = wrap(np.where(A == 3, np.nan, A))
    for call in CALLS.values():
        with pytest.raises(LinAlgError, match=r"not finite.*missing"):
            call(gapped, B)
    assert np.isnan(anyeig.eigvalsh(gapped, on_error="nan")).all()
    np.testing.assert_allclose(anyeig.eigvalsh(gapped, mask=[True, False, True]), [4, 6, 0])


@pytest.mark.parametrize(
    "gapped", [pd.Series([1, None, 1], dtype="boolean"), np.ma.masked_array([1, 1, 1], [0, 1, 0])]
)
def test_a_gap_in_any_other_operand_is_refused(gapped):
    calls = {
        "mask": lambda: anyeig.eigh(A, mask=gapped),
        "floor": lambda: anyeig.logm([A] * 3, floor=gapped),
        "weights": lambda: anyeig.density_matrix(np.stack([A] * 3), n_electrons=2, weights=gapped),
        "w_bar": lambda: anyeig.eigh_vjp(A)[1](gapped, None),
        "kt": lambda: anyeig.density_matrix(A, n_electrons=2, kt=list(gapped)[1]),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"{name} has missing entries"):
            call()


def test_masks_and_numbers_may_be_containers():
    mask, counts = [True, False, True], [2, 4]
    expected = anyeig.density_matrix(A, n_electrons=counts, mask=mask).density
    for wrap in (lambda x: pd.Series(x).convert_dtypes()), xr.DataArray, np.ma.masked_array:
        found = anyeig.density_matrix(A, n_electrons=wrap(counts), mask=wrap(mask)).density
        np.testing.assert_allclose(found, expected, atol=1e-14)


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        (["Float32", "float32", "bool"], np.float32),
        (["Float32", "Int64", "Sparse[float]"], np.float64),
        (["complex128", "Int8", "boolean"], np.complex128),
        (["category", "uint8", "object"], np.float64),
    ],
)
def test_mixed_columns_get_their_common_dtype(dtypes, expected):
    rows = np.array([[1, 0, 1], [3, 2, 0], [0, 5, 0], [2, 2, 1]])
    frame = labelled(rows).astype(dict(zip(LABELS, dtypes, strict=True)))
    found = StreamingPCA(2).partial_fit(frame[:0]).partial_fit(frame).components_
    assert found.dtype == expected
    np.testing.assert_allclose(found, StreamingPCA(2).partial_fit(rows).components_, atol=1e-7)


def test_a_column_of_dates_or_text_is_named():
    for column in pd.date_range("2020", periods=3), ["1", "2", "3"]:
        with pytest.raises(TypeError, match=r"expected numbers.*'when'"):
            StreamingPCA(1).partial_fit(labelled(A).assign(when=column))
        with pytest.raises(TypeError, match="expected numbers"):
            kalman.log_likelihood(pd.Series(column), 0.5, 1.0, 1.0, 1.0)


@every_container
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_a_gap_in_a_series_is_a_missing_value(wrap, outputs):
    y = np.random.default_rng(0).integers(-5, 6, (30, *outputs)).astype(float)
    y.flat[[3, 4, 17]] = np.nan
    model = np.array([[0.8]]), np.ones((*outputs, 1)).reshape(-1, 1), 1.0, np.ones(outputs or 1)
    given = wrap(y)
    before = repr(given)
    found = kalman.log_likelihood(given, wrap(model[0]), *model[1:])
    assert found == pytest.approx(kalman.log_likelihood(y, *model), rel=1e-13)
    assert repr(given) == before


def test_noise_is_fitted_to_a_nullable_series():
    y = np.cumsum(np.random.default_rng(0).integers(-5, 6, 40)) + np.arange(40.0) % 3 * 4
    y[[5, 20]] = np.nan
    found, expected = (kalman.fit_noise(x, 1.0, 1.0) for x in (pd.Series(y, dtype="Int64"), y))
    np.testing.assert_allclose([found.q, found.r], [expected.q, expected.r], rtol=1e-12)


def test_a_gap_in_a_model_is_refused():
    with pytest.raises(LinAlgError, match="Only y may have gaps"):
        kalman.log_likelihood([1.0, 2.0], np.ma.masked_array([[0.5]], True), 1.0, 1.0, 1.0)
