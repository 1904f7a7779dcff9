"""Read and write sample files from real programs and scanners."""

import numpy as np
import pytest

from pcclean.attributes.frame import GeographicFrame, find_local_frame
from pcclean.attributes.transfer import replace_positions
from pcclean.errors import PccleanError
from pcclean.formats import read, read_stored
from pcclean.formats.registry import get_format_by_extension

EXPECTED_ERRORS = {
    "binary_expe.pts": "binary",
    "text_leica.ptx": "PTX",
}


@pytest.fixture(scope="module")
def paths(sample_data):
    candidates = [path for directory in ("formats", "scans") for path in sorted((sample_data / directory).rglob("*"))]
    return [
        path
        for path in candidates
        if (get_format_by_extension(path) and path.name != "MANIFEST.tsv") or path.name in EXPECTED_ERRORS
    ]


def sort_rows(cloud):
    return cloud.take(np.lexsort([*cloud.fields.values(), *cloud.positions.T]))


def test_read_rejects_only_unsupported_samples(paths):
    for path in paths:
        if path.name in EXPECTED_ERRORS:
            with pytest.raises(PccleanError, match=EXPECTED_ERRORS[path.name]):
                read(path)
        else:
            with read_stored(path) as cloud:
                assert isinstance(find_local_frame(cloud), GeographicFrame) == ("degrees" in path.name), path.name


def test_samples_round_trip_with_their_fields(paths, encode, decode, assert_same_cloud):
    for path in paths:
        if path.name in EXPECTED_ERRORS:
            continue
        cloud = read(path)
        actual = decode(encode(cloud), cloud.header.format)
        assert_same_cloud(*(map(sort_rows, (actual, cloud)) if cloud.header.format == "copc" else (actual, cloud)))
        cloud = cloud.take(range(min(len(cloud), 2000)))
        cloud = replace_positions(cloud, cloud.positions + 0.001)
        actual = decode(encode(cloud), cloud.header.format)
        assert list(actual.fields) == list(cloud.fields), path.name
        np.testing.assert_allclose(
            actual.positions, cloud.positions, rtol=0, atol=cloud.tolerance + 1e-9, err_msg=path.name
        )
