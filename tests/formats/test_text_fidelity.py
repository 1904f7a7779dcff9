"""Preserve the text of a file, and do not mistake its other content for points."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcclean.attributes.transfer import interpolate_fields
from pcclean.cloud import Header, PointCloud
from pcclean.formats import DataLossWarning, read_stored
from pcclean.formats.ascii import lines as line_module
from pcclean.formats.ascii.cells import parse_canonical_cells
from pcclean.formats.ascii.source_text import attach_source_text, detach_source_text

CELLS = ["1.10", "1.1", "1E5", "+7", "007", "-0", "-0.0", ".5", "5.", "12", "", "NA", "1700000001.123456789", "2.50"]


def make_lines(cells, separator=","):
    return [separator.join([f"{row}.5", "2.5", "3.5", cell]) + "\n" for row, cell in enumerate(cells)]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(CELLS), min_size=2, max_size=8), st.sampled_from([",", ";", ", "]))
def test_fields_keep_their_text_after_rows_are_removed(encode, decode, cells, separator):
    lines = [separator.join(["x", "y", "z", "code"]) + "\n", *make_lines(cells, separator)]
    lines = [line.replace(".", ",") for line in lines] if separator == ";" else lines
    cloud = decode("".join(lines))
    assert list(cloud.fields) == ["code"]
    assert encode(cloud).decode() == "".join(lines)
    assert encode(cloud.take(range(1, len(cells)))).decode() == "".join(lines[:1] + lines[2:])


@given(st.lists(st.text("0123456789.-+e", max_size=7), min_size=1, max_size=2), st.integers(0, 2))
def test_parse_canonical_cells_accepts_only_reproducible_text(cells, decimals):
    pattern = r"-?(0|[1-9]\d*)" + (rf"\.\d{{{decimals}}}" if decimals else "(?<!-0)")
    values = parse_canonical_cells(np.array(cells, bytes), decimals, ".", "nan")
    if all(re.fullmatch(pattern, cell) for cell in cells):
        assert [f"{value:.{decimals}f}" for value in values] == cells
    else:
        assert values is None


def test_stored_cloud_keeps_text_that_starts_late(monkeypatch, encode):
    monkeypatch.setattr(line_module, "BLOCK_CHARACTERS", 4096)
    cells = ["1.25"] * 2000
    cells[1501] = "1.250"
    text = "x,y,z,code\n" + "".join(make_lines(cells))
    with read_stored(io.BytesIO(text.encode())) as cloud:
        assert encode(cloud).decode() == text
        warnings = []
        assert b"source_text" not in encode(cloud, "ply", warnings)
        assert not warnings


def test_upsampling_copies_text_of_nearest_point(encode, decode):
    cloud = attach_source_text(decode("x,y,z,code\n0,0,0,1.10\n9,0,0,1.1\n"))
    upsampled = detach_source_text(interpolate_fields(cloud, np.array([[8.0, 0, 0], [1, 0, 0]])))
    assert list(upsampled.fields) == ["code"]
    assert encode(upsampled) == b"x,y,z,code\n8,0,0,1.1\n1,0,0,1.10\n"


def test_changed_value_replaces_its_text(encode, decode):
    cloud = decode("x,y,z,code\n0,0,0,1.10\n9,0,0,1E5\n").with_field("code", [1.1, 2.5])
    assert encode(cloud) == b"x,y,z,code\n0,0,0,1.10\n9,0,0,2.5\n"


def test_text_keeps_quotes_of_a_column(encode, decode):
    text = '"","x","y","z","kind"\n"1",1.5,2.5,3.5,"tree"\n"2",4.5,5.5,6.5,"kerb"\n'
    assert encode(decode(text)).decode() == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_round_trips(encode, decode, encoding):
    data = "\ufeffx\ty\tz\tnote\r\n1.5\t2.5\t3.5\tÜbergang 橋\r\n".encode(encoding)
    cloud = decode(data)
    assert cloud.fields["note"].tolist() == ["Übergang 橋"]
    assert encode(cloud) == data


@pytest.mark.parametrize(
    ("header", "pattern", "footer"),
    [
        ("name,x,y,z", "P{0},{0}.5,2.5,3.5", "Total,9.5,9.5,9.5"),
        ("id,x,y,z", "{0},{0}.5,2.5,3.5", "Sum:,9.5,9.5,9.5\nAverage,1.5,2.5,3.5"),
        ("x,y,z,code", "{0}.5,2.5,3.5,kerb", "9.5,9.5,9.5,TOTAL"),
        ("x,y,z", "{0}.5,2.5,3.5", "Total,30,"),
        ("name x y z", "P{0} {0}.5 2.5 3.5", "Grand Total 9.5 9.5 9.5"),
    ],
)
def test_summary_rows_are_reported_and_skipped(encode, decode, header, pattern, footer):
    text, warnings = "\n".join([header, *map(pattern.format, range(1, 31)), ""]), []
    assert encode(decode(text + footer + "\n", warnings=warnings)).decode() == text
    assert [type(warning) for warning in warnings] == [DataLossWarning]


@pytest.mark.parametrize("labels", [["Total station"] * 3, ["max", "kerb", "max"]])
def test_points_with_labels_like_summaries_are_kept(decode, labels):
    assert len(decode("name,x,y,z\n" + "".join(f"{label},1.5,2.5,3.5\n" for label in labels))) == 3


def test_ambiguous_comma_is_reported_and_keeps_three_decimals(encode, decode):
    warnings = []
    cloud = decode("x\ty\tz\n20,236\t11,016\t3,550\n", warnings=warnings)
    assert "20,236 is ambiguous" in warnings[0]
    displaced = replace(cloud, positions=cloud.positions + 0.0012, tolerance=0.001)
    assert encode(displaced) == b"x\ty\tz\n20,237\t11,017\t3,551\n"


@pytest.mark.parametrize("mark", [",", "."])
@pytest.mark.parametrize("start", [900, 1_020_000])
def test_unambiguous_thousands_separator_is_read(decode, mark, start):
    expected = start + np.arange(90).reshape(3, 30).T * 10
    text = "".join("\t".join(f"{value:,}" for value in row) + "\n" for row in expected.tolist())
    np.testing.assert_array_equal(decode(text.replace(",", mark)).positions, expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"gps_time": [1.0, 2.0]}, ["", ""]),
        ({"intensity": np.array([0, 65535], "u2"), "label": [1, 2]}, [" -2048", " 2047"]),
        ({"intensity": [0.0, 1.0]}, [" -2048", " 2047"]),
        ({"intensity": [-1035, 12]}, [" -1035", " 12"]),
        ({"red": [0, 65535], "green": [0, 257], "blue": [0, 0]}, [" 0 0 0 0", " 0 255 1 0"]),
    ],
)
def test_pts_has_standard_columns(encode, fields, expected):
    warnings = []
    lines = encode(PointCloud(np.ones((2, 3)), fields), "pts", warnings).decode().splitlines()
    assert lines == ["2", *(f"1 1 1{cells}" for cells in expected)]
    assert any(isinstance(warning, DataLossWarning) for warning in warnings) == bool({"gps_time", "label"} & {*fields})


def test_pts_intensity_uses_declared_limits(encode):
    cloud = PointCloud(np.ones((1, 3)), {"intensity": [2047]}, Header(format="e57", intensity_limits=(0, 2047)))
    assert encode(cloud, "pts") == b"1\n1 1 1 2047\n"
