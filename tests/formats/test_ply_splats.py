"""Compressed Gaussian splats."""

import io

import numpy as np
import plyfile
import pytest

import pcclean
from pcclean.errors import FormatError

PACKED_NAMES = "packed_position", "packed_rotation", "packed_scale", "packed_color"
RANGE_NAMES = "x", "y", "z", "scale_x", "scale_y", "scale_z"


def make_compressed_splats(range_count=2, harmonic_count=257):
    """Return a file of 257 equal vertices. Every range is 0 to 1 in the first chunk, and 10 to 12 in the second."""
    ranges = np.zeros(range_count, [(f"{bound}_{name}", "f4") for bound in ("min", "max") for name in RANGE_NAMES])
    ranges[:] = [(0,) * 6 + (1,) * 6, (10,) * 6 + (12,) * 6][:range_count]
    vertices = np.zeros(257, [(name, "u4") for name in PACKED_NAMES])
    vertices[:] = 2047 << 21, 2 << 30 | 1023 << 20 | 512 << 10 | 512, 1023 << 11, 0xFF000033
    harmonics = np.full(harmonic_count, 160, [("f_rest_0", "u1")])
    rows = {"chunk": ranges, "vertex": vertices, "sh": harmonics}
    plyfile.PlyData([plyfile.PlyElement.describe(rows[name], name) for name in rows]).write(stream := io.BytesIO())
    return io.BytesIO(stream.getvalue())


def test_compressed_splats_round_trip_as_plain_splats():
    pcclean.write(pcclean.read(make_compressed_splats()), stream := io.BytesIO(), format="ply")
    (vertices,) = plyfile.PlyData.read(io.BytesIO(stream.getvalue())).elements
    expected = {"x": 12, "y": 10, "z": 10, "f_dc_0": 1.772, "f_dc_1": -1.772, "f_dc_2": -1.772, "f_rest_0": 1.016}
    expected |= {"opacity": np.log(0.2 / 0.8), "scale_0": 10, "scale_1": 12, "scale_2": 10}
    expected |= {"rot_0": 0.707, "rot_1": 0, "rot_2": 0.707, "rot_3": 0}
    assert vertices.data.dtype == [(name, "<f4") for name in expected]
    assert vertices.data[256].tolist() == pytest.approx(list(expected.values()), abs=1e-3)
    assert vertices.data[255].tolist()[:3] == (1, 0, 0)


@pytest.mark.parametrize("counts", [{"range_count": 1}, {"harmonic_count": 256}])
def test_read_rejects_compressed_splats_with_missing_rows(counts):
    with pytest.raises(FormatError, match="invalid compressed Gaussian splats"):
        pcclean.read(make_compressed_splats(**counts))
