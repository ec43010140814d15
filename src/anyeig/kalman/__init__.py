"""Noise covariances of a linear state-space model, by maximum likelihood.

The model is x[t+1] = A x[t] + w and y[t] = C x[t] + v, with w ~ N(0, Q) and v ~ N(0, R).
"""

from anyeig.kalman._fit import NoiseFit, fit_noise
from anyeig.kalman._likelihood import log_likelihood, output_covariance

__all__ = ["NoiseFit", "fit_noise", "log_likelihood", "output_covariance"]
