"""Encode arrays for the scripts of the HTML report."""

from base64 import b64encode

import numpy as np


def encode_array(values: np.ndarray, dtype: str) -> str:
    """Round `values` to the integer `dtype` and return their bytes in base64."""
    return b64encode(np.rint(values).astype(dtype).tobytes()).decode()
