"""anyeig's contract as a test suite: `pytest --pyargs anyeig_conformance`."""
