import io

import numpy as np
import pytest

from pcclean import formats
from pcclean.cloud import PointCloud


@pytest.fixture(scope="session")
def encode():
    """Return a function that writes `cloud` to bytes and appends its warnings to `warnings`."""

    def encode(cloud, format=None, warnings=None):
        stream = io.BytesIO()
        formats.write(cloud, stream, format=format, note=None if warnings is None else warnings.append)
        return stream.getvalue()

    return encode


@pytest.fixture(scope="session")
def decode():
    """Return a function that reads a cloud from the bytes or string `data` and appends its warnings to `warnings`."""

    def decode(data, format=None, warnings=None):
        stream = io.BytesIO(data.encode() if isinstance(data, str) else data)
        return formats.read(stream, format=format, note=None if warnings is None else warnings.append)

    return decode


@pytest.fixture(scope="session")
def assert_same_cloud():
    def assert_same_cloud(cloud, expected):
        np.testing.assert_array_equal(cloud.positions, expected.positions)
        assert list(cloud.fields) == list(expected.fields)
        for name, values in expected.fields.items():
            np.testing.assert_array_equal(cloud.fields[name], values, err_msg=name, strict=True)

    return assert_same_cloud


@pytest.fixture(scope="session")
def colored_cloud():
    """Return 300 colored points at projected coordinates, rounded to millimeters."""
    random = np.random.default_rng(0)
    positions = np.round(random.uniform(0, 50, (300, 3)) + np.array([665_000, 5_648_000, 240]), 3)
    colors = {name: random.integers(0, 256, 300, np.uint8) for name in ("red", "green", "blue")}
    return PointCloud(positions, colors)
