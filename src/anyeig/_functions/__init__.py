"""Functions of a matrix, V f(w) Vᴴ, whose derivatives are exact at repeated eigenvalues."""
