"""Hamiltonian and overlap matrices of molecules and crystals."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, datasets, references

ILL_CONDITIONED = "C2H4_x1 H6_r0.90 C2H6_x2 H8_r0.74 H10_r0.74 H12_r0.74 H12_r0.65"


def test_k_points(target, scheme):
    for crystal in datasets.entries("chemistry/kpoints.npz").values():
        exact = [references.eigh(*pair)[0] for pair in zip(crystal["h"], crystal["s"], strict=True)]
        for copies in 1, 8:
            h, s = (np.tile(crystal[name], (copies, 1, 1)) for name in "hs")
            w, v = target.call(anyeig.eigh, h, s, scheme=scheme)
            checks.close(w, np.tile(exact, (copies, 1)), 1e-12, scale=1, name="k-point eigenvalues")
            checks.close(h @ v, s @ v * w[:, None, :], 1e-12, scale=1)


@pytest.mark.parametrize(("largest", "copies"), [(240, 1), (33, 4)])
def test_molecules_as_one_padded_batch(target, scheme, largest, copies):
    if largest > 33 and target.name.startswith("strict") and scheme == "lowd":
        pytest.skip("slow without a route for ragged batches")
    molecules = datasets.entries("chemistry/xtb.npz").values()
    molecules = [m for m in molecules if len(m["h"]) <= largest] * copies
    (h, mask), (s, _) = (anyeig.pack([target.array(m[name]) for m in molecules]) for name in "hs")
    w, v = map(target.numpy, anyeig.eigh(h, s, mask=mask, scheme=scheme))
    for found, molecule in zip(w, molecules, strict=True):
        exact = references.eigh(molecule["h"], molecule["s"])[0]
        checks.close(found[: len(exact)], exact, 1e-12, scale=1, name="xTB eigenvalues")
    checks.check_padded(target.numpy(h), target.numpy(mask), w, v, target.numpy(s), label="xTB")
    if largest <= 33:
        checks.close(target.numpy(anyeig.eighb(h, s, scheme)[0]), w, 1e-12, scale=1)


@pytest.mark.parametrize("name", ILL_CONDITIONED.split())
def test_ill_conditioned_overlap_gives_the_accurate_answer_or_an_error(run, scheme, name):
    entry = datasets.entries("chemistry/illcond.npz")[name]
    h, s, occupied = entry["h"], entry["s"], int(entry["n_electrons"]) // 2
    if run.in_batch and not run.target.has_kernel:
        pytest.skip("no kernel")
    try:
        w = run(anyeig.eigh, h, s, scheme=scheme).eigenvalues
    except anyeig.LinAlgError as error:
        if np.linalg.cond(s) > 1e13 and "rcond" in str(error):
            return
        raise
    # Past cond(s) = 1e13 the last bit of the input moves the levels by more than 1e-8.
    limit, label = (1e-8, "below") if np.linalg.cond(s) < 1e13 else (1e-6, "above")
    exact = entry["eigenvalues"][:occupied]
    checks.close(w[:occupied], exact, limit, scale=1, name=f"occupied levels, {label} cond 1e13")
