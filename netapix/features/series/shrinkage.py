"""How much of a network's correction to a classical forecast, the *prior*, to use.

A share below 1 is an average of the two forecasts, which tends to beat both (Bates and Granger, 1969). The share is not
fitted: which of two close forecasts wins on one stretch of time says little about the next.
"""

import numpy as np

from netapix.backends.types import Array

# The share falls from 1 as the network's held-out error, over the prior's, goes from clearly better to close.
ERROR_RATIOS = 0.65, 0.85
SHARES = 1.0, 0.75


def choose_shrinkage(corrections: Array, residuals: Array) -> Array:
    """Each target's share. The arrays are [sample, step, target], and `residuals` are truth - prior, or NaN."""
    errors = np.nansum(abs(residuals - corrections), axis=(0, 1))
    prior_errors = np.nansum(abs(residuals), axis=(0, 1))
    return np.interp(errors / np.maximum(prior_errors, 1e-9), ERROR_RATIOS, SHARES)
