"""Linear state-space models: their states, their likelihood, and their noise covariances.

The model is x[t+1] = A x[t] + w and y[t] = C x[t] + v, with w ~ N(0, Q) and v ~ N(0, R).
"""

from anyeig.kalman._fit import NoiseFit, fit_noise
from anyeig.kalman._likelihood import log_likelihood, output_covariance
from anyeig.kalman._model import PerStep
from anyeig.kalman._states import States, filter_states, smooth_states

__all__ = [  # noqa: RUF022
    "filter_states", "smooth_states", "States", "PerStep",
    "fit_noise", "NoiseFit", "log_likelihood", "output_covariance",
]  # fmt: skip
