"""Matrices known by their products: what `partial_eigh` and the learners share."""
