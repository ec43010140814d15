"""All eigenpairs of dense matrices, and their derivatives."""
