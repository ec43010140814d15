"""The models of `anyeig.kalman` in statsmodels, written as its manual advises."""

import warnings

import numpy as np
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV
from statsmodels.tsa.statespace.mlemodel import MLEModel


class NoiseModel(MLEModel):
    """The parameters are the Cholesky factors of Q and R, or their diagonals.

    A stack of matrices varies in time.
    """

    def __init__(self, y, a, c, structure="full", g=None):
        g = np.eye(a.shape[-1]) if g is None else g
        (n, m), p = g.shape[-2:], c.shape[-2]
        stable = a.ndim == 2 and np.abs(np.linalg.eigvals(a)).max() < 1 - 1e-9
        start = "stationary" if stable else "diffuse"
        super().__init__(y, k_states=n, k_posdef=m, initialization=start)
        self.set(design=c, transition=a, selection=g)
        entries = np.tril_indices if structure == "full" else np.diag_indices
        self._blocks = [("state_cov", m, entries(m)), ("obs_cov", p, entries(p))]

    def set(self, **matrices):
        for name, x in matrices.items():
            self[name] = np.asfortranarray(np.moveaxis(x, 0, -1)) if x.ndim == 3 else x

    def smoothed(self, q, r):
        """Smooth the states alone, without the disturbances and the summary of a fit."""
        self.set(state_cov=q, obs_cov=r)
        return self.ssm.smooth(smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV)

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
