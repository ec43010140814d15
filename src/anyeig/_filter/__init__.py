"""The recursions of a Kalman filter, which adapters may replace by kernels."""
