"""Check the matrix of one round, in any of its forms."""

import math

import numpy as np

from anyeig._backend import Array, backend_of
from anyeig._checks import asymmetry_tolerance, clean
from anyeig._errors import OK, LinAlgError
from anyeig._inputs import as_operands, to_array
from anyeig._matrix import adjoint, is_complex
from anyeig.online._running_sum import RunningSum
from anyeig.online._space import Space
