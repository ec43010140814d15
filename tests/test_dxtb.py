"""dxtb gives the same results with `anyeig.eighb` in the place of tad-mctc's."""

from unittest import mock

import pytest

import anyeig

torch = pytest.importorskip("torch")
pytest.importorskip("dxtb")

import dxtb_jobs as jobs  # noqa: E402

# These are closed shells, whose gradient dxtb's broadening leaves exact.
pytestmark = pytest.mark.filterwarnings("error::anyeig.TiedEigenvaluesWarning")

PADDED = "H2", "LiH", "H2O", "CH4", "SiH4"


def check(quantity, system, tolerance):
    ours = mock.Mock(wraps=anyeig.eighb)
    found = jobs.run(ours, quantity, *system)
    assert ours.called
    expected = jobs.run(jobs.SOLVERS["tad-mctc"], quantity, *system)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    return found


@pytest.mark.parametrize("quantity", ["energy", "forces"])
@pytest.mark.parametrize("name", ["H2O", "CH4", "LYS_xao"])
def test_one_molecule(name, quantity):
    check(quantity, jobs.molecule(name), 1e-11)


@pytest.mark.parametrize("quantity", ["energy", "forces"])
@pytest.mark.parametrize("copies", [1, 8], ids=["single", "kernel"])
def test_a_padded_batch(copies, quantity):
    check(quantity, jobs.batch(*PADDED * copies), 1e-11)


def test_the_frequencies_of_water():
    assert len(check("vibration", jobs.molecule("H2O"), 1e-11)) == 3


@pytest.mark.parametrize("axis", range(3))
def test_the_frequency_of_a_diatomic_on_an_axis(axis):
    # Along y, tad-mctc takes the inertia tensor's zero row for padding, and is wrong.
    expected = jobs.run(jobs.SOLVERS["tad-mctc"], "vibration", *jobs.diatomic(0))
    found = jobs.run(anyeig.eighb, "vibration", *jobs.diatomic(axis))
    assert len(found) == 1
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)
