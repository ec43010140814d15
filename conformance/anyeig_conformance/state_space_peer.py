"""The model of `kalman.fit_noise` in statsmodels, written as its manual advises."""

import warnings

import numpy as np
from statsmodels.tsa.statespace.mlemodel import MLEModel


class NoiseModel(MLEModel):
    """The parameters are the Cholesky factors of Q and R, or their diagonals."""

    def __init__(self, y, a, c, structure="full"):
        n, p = len(a), len(c)
        stable = np.abs(np.linalg.eigvals(a)).max() < 1 - 1e-9
        super().__init__(y, k_states=n, initialization="stationary" if stable else "diffuse")
        self["design"], self["transition"], self["selection"] = c, a, np.eye(n)
        entries = np.tril_indices if structure == "full" else np.diag_indices
        self._blocks = [("state_cov", n, entries(n)), ("obs_cov", p, entries(p))]

    @property
    def start_params(self):
        size = np.sqrt(np.nanvar(np.diff(self.endog, axis=0)) / 3)
        return np.concatenate([size * np.eye(n)[entries] for _, n, entries in self._blocks])

    def update(self, params, **options):
        params = super().update(params, **options)
        for name, n, entries in self._blocks:
            root = np.zeros((n, n), dtype=params.dtype)
            root[entries], params = np.split(params, [len(entries[0])])
            self[name] = root @ root.T

    def search(self):
        """Return the parameters that L-BFGS finds, without the cost of smoothing or errors."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.fit(disp=False, maxiter=500, return_params=True)

    def exact_log_likelihood(self, params):
        """Evaluate without the shortcut that freezes the filter once it seems steady."""
        self.ssm.tolerance = 0
        return float(self.loglike(params))
