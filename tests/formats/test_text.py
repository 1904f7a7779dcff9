import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcclean.attributes.transfer import interpolate_fields, replace_positions
from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.formats.ascii.formatter import Column, WriteDialect, format_rows
from pcclean.formats.ascii.parser import WHITESPACE_DIALECT, ColumnType, ParseDialect, parse_table

POINTS = [[1.5, 2.25, -3.125], [4.5, 5.75, 6.375], [7.5, 8.25, 9.625]]


def make_rows(pattern):
    return "".join(pattern.format(*point, n=point_id) + "\n" for point_id, point in enumerate(POINTS, 1))


@settings(max_examples=150)
@given(
    marks=st.sampled_from(
        [(" ", "."), ("\t", "."), (",", "."), (", ", "."), (";", "."), (";", ","), ("\t", ","), (" ", ",")]
    ),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    bom=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from([None, "Survey of 12 March 2024", "# exported 1 2 3", "Site: quarry, north face"]),
    names=st.sampled_from(
        [None, "x y z r g b", "X Y Z Red Green Blue", "//X Y Z R G B", "EASTING NORTHING ELEVATION R G B"]
    ),
    has_count_line=st.booleans(),
    empty_rows=st.lists(st.integers(0, 12), max_size=3),
    point_count=st.integers(1, 12),
)
def test_text_round_trips_any_dialect(
    colored_cloud, encode, decode, marks, newline, bom, title, names, has_count_line, empty_rows, point_count
):
    separator, decimal = marks
    cloud = colored_cloud.take(range(point_count))
    lines = [
        line for line in (title, names and names.replace(" ", separator), has_count_line and str(point_count)) if line
    ]
    for point, *color in zip(cloud.positions, *cloud.fields.values(), strict=True):
        lines.append(separator.join([*(f"{value:.3f}".replace(".", decimal) for value in point), *map(str, color)]))
    expected = bom + newline.join([*lines, ""])
    for row in empty_rows:
        lines.insert(row, separator * (5 * (row % 2)))
    actual = decode(bom + newline.join([*lines, ""]))
    np.testing.assert_array_equal(actual.positions, cloud.positions)
    np.testing.assert_array_equal(list(actual.fields.values()), list(cloud.fields.values()))
    assert encode(actual).decode() == expected


@given(st.data(), st.sampled_from(["f4", "f8", "i8", "u8", "u1", "i2"]))
def test_format_rows_round_trips_numbers(data, code):
    dtype = np.dtype(code)
    if dtype.kind == "f":
        numbers = st.floats(width=8 * dtype.itemsize)
    else:
        numbers = st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.array(data.draw(st.lists(numbers, min_size=1)), dtype)
    lines = b"".join(format_rows([Column(values)], WriteDialect())).decode().splitlines()
    (actual,) = parse_table(
        lines, range(len(lines)), [ColumnType.FLOAT if dtype.kind == "f" else ColumnType.INTEGER]
    ).columns
    np.testing.assert_array_equal(actual.astype(dtype), values)


@given(st.lists(st.integers(-(10**14), 10**14), min_size=1), st.integers(0, 12))
def test_format_rows_matches_python_fixed_point(scaled_values, decimals):
    values = np.array(scaled_values) / 10**decimals
    text = b"".join(format_rows([Column(values, decimals)], WriteDialect())).decode()
    assert text.split() == [f"{value:.{decimals}f}" for value in values]


@given(st.floats(allow_nan=False), st.sampled_from(["{!r}", "{:.17e}", "{:+.17G}"]))
def test_parse_number_matches_python_float(value, pattern):
    assert WHITESPACE_DIALECT.parse_number(pattern.format(value)) == value


@pytest.mark.parametrize(
    "text",
    [
        "Point,Northing,Easting,Elev,Code\n" + make_rows("P{n},{1},{0},{2},big tree"),
        "z;y;x\n" + make_rows("{2};{1};{0}"),
        "X (m) Y (m) Z (m)\n" + make_rows("{0} {1} {2}"),
        "X,Y,Z\nm,m,m\n" + make_rows("{0},{1},{2}"),
        "sep=;\nQuarry;;\n;;\nx;y;z\n" + make_rows("{0};{1};{2}"),
        "x,y,z,\n" + make_rows("{0},{1},{2},"),
        ",x,y,z\n" + make_rows("{n},{0},{1},{2}"),
        "0,1,2\n" + make_rows("{0},{1},{2}"),
        '"x","y","z"\n' + make_rows('"{0}"!"{1}"!"{2}"').replace(".", ",").replace("!", ","),
        "# columns: x, y, z\n" + make_rows("  {0:12.6e}   {1:12.6E} {2} "),
        "id\tx\ty\tz\twhen\n" + make_rows("{n}\t{0}\t{1}\t{2}\t1 May 2024 10 30"),
        "My first scan\n" + make_rows("{0} {1} {2}"),
        "Origin,100.5,200.5,0.5\nX,Y,Z,I\n" + make_rows("{0},{1},{2},{n}"),
        "time,a,b,c\n" + make_rows("{n}.5,{0},{1},{2}"),
        make_rows("{0} {1} {2} 1 2 3").replace(" ", "\t", 10),
        make_rows("{n} {0} {1} {2}"),
        make_rows("T{n},{0},{1},{2},kerb"),
        make_rows("{0}\t\t{1}\t\t{2}"),
        make_rows("{0} {1} {2}").replace("-", "\u2212"),
        make_rows("{0} {1} {2}").replace("6.375", "6.375 # checked"),
        make_rows("1\n{0} {1} {2}"),
        make_rows("x,y,z\n{0},{1},{2}"),
        make_rows("{0} {1} {2}") + "\x1a",
    ],
)
def test_read_accepts_common_layouts(encode, decode, assert_same_cloud, text):
    cloud = decode(text)
    assert cloud.positions.tolist() == POINTS
    assert_same_cloud(decode(encode(cloud)), cloud)


def test_read_distinguishes_colored_voxels_from_decimal_commas(decode):
    assert decode("1,2,3,200,100,50\n4,5,6,70,80,90\n").positions.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_read_accepts_thousands_separators(decode):
    assert decode("665.187,5;5.648.349,25;241,5\n").positions.tolist() == [[665187.5, 5648349.25, 241.5]]
    assert decode('"665,187.5","5,648,349.25",241.5\n').positions.tolist() == [[665187.5, 5648349.25, 241.5]]


def test_text_round_trips_ids_strings_and_missing_values(encode, decode):
    text = f'id,x,y,z,hash,depth,note\n007,1.0,2.0,3.0,{2**63 + 1},,"a, b"\n008,nan,nan,nan,5,0.50,\n'
    cloud = decode(text)
    assert cloud.valid.tolist() == [True, False]
    assert encode(cloud).decode() == text


def test_read_converts_id_column_to_strings_on_late_string(decode):
    lines = ["id x y z", *(f"{number} 1.5 2.5 3.5" for number in range(25_000))]
    lines[24_002] = "CP1 1.5 2.5 3.5"
    assert decode("\n".join(lines)).fields["id"][[0, 24_001]].tolist() == ["0", "CP1"]


@pytest.mark.parametrize(
    ("cells", "format", "names"),
    [
        ("200 100 50", "xyz", "red green blue"),
        ("0.6 0 -0.8", "xyz", "nx ny nz"),
        ("200 100 50 0 0.6 0.8", "xyz", "red green blue nx ny nz"),
        ("-1035 200 100 50", "pts", "intensity red green blue"),
        ("0.35", "xyz", "intensity"),
        ("2", "xyz", "column_4"),
        ("1 2 6", "xyz", "column_4 column_5 column_6"),
    ],
)
def test_read_infers_unnamed_columns_from_values(decode, cells, format, names):
    assert list(decode(make_rows("{0} {1} {2} " + cells), format).fields) == names.split()


def test_read_distinguishes_trailing_label_from_blue(colored_cloud, decode):
    stream = io.BytesIO()
    np.savetxt(
        stream, np.column_stack([colored_cloud.positions, *colored_cloud.fields.values(), np.arange(300) % 3 * 40])
    )
    assert list(decode(stream.getvalue()).fields) == ["red", "green", "blue", "column_7"]


def test_write_updates_counts_and_comments_after_row_changes(encode, decode):
    cloud = decode("2\n1 1 1\n2 2 2\n# second scan\n2\n3 3 3\n4 4 4\n")
    assert encode(cloud.take([0, 2, 3])) == b"1\n1 1 1\n# second scan\n2\n3 3 3\n4 4 4\n"
    assert encode(interpolate_fields(cloud, np.ones((3, 3)))) == b"# second scan\n3\n" + b"1 1 1\n" * 3


@pytest.mark.parametrize("header", ["", "X Y Z\n", "//X Y Z\n"])
def test_write_preserves_name_of_added_field(encode, decode, header):
    cloud = decode(header + make_rows("{0} {1} {2}")).with_field("outlier", np.array([False, True, False]))
    assert decode(encode(cloud)).fields["outlier"].tolist() == [0, 1, 0]


@pytest.mark.parametrize(("displacement", "decimals"), [(0.5, 3), (0.002, 4)])
def test_write_adds_decimals_only_for_small_displacement(colored_cloud, encode, decode, displacement, decimals):
    cloud = decode(encode(colored_cloud, "xyz"))
    cloud = replace_positions(cloud, cloud.positions + np.random.default_rng(0).normal(0, displacement, (300, 3)))
    assert len(encode(cloud).split()[0].partition(b".")[2]) >= decimals
    assert np.abs(decode(encode(cloud)).positions - cloud.positions).max() <= 0.51 * 10.0**-decimals
    assert (len(encode(cloud)) == len(encode(colored_cloud, "xyz"))) == (decimals == 3)


def test_write_uses_default_layout_of_other_format(encode, decode):
    cloud = decode("X;Y;Z;Label\n1,5;2,5;3,5;7\n")
    assert encode(cloud, "xyz") == b"# x y z Label\n1.5 2.5 3.5 7\n"
    assert encode(PointCloud(cloud.positions), "csv") == b"x,y,z\n1.5,2.5,3.5\n"
    assert encode(PointCloud(cloud.positions), "pts") == b"1\n1.5 2.5 3.5\n"


def test_read_marks_named_geographic_coordinates(decode):
    cloud = decode("Lat,Lon,Alt (ft)\n" + make_rows("{1},{0},{2}"))
    assert "Lon and Lat" in cloud.header.geographic_evidence
    assert cloud.header.vertical_unit.size == 0.3048
    assert cloud.positions.tolist() == POINTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5 2.5 3.5\n\n1.5 x 3.5\n1.5 2.5 3.5\n", "line 3: 'x' is not a number"),
        ("1.5 x 3.5\n1.5 2.5 3.5\n1.5 2.5 3.5\n", "line 1: 'x' is not a number"),
        ("1.5 2.5\n1.5 2.5 3.5\n1.5 2.5 3.5\n", "line 1: expected 3 values but found 2"),
        ("1 2 3\n4 5 6\n7 8 9 10\n", "line 3: expected 3 values but found 4"),
        ("1 2 3\n4 5 6\n7", "line 3: expected 3 values but found 1"),
        ("1.5,2.5,3.5\n1.5,,3.5\n", "line 2: a coordinate is missing"),
        ("1.5,2.5,3.5\n#DIV/0!,2.5,3.5\n", "line 2: '#DIV/0!' is not a number"),
        ("1,5;2,5;3,5\n1.234;2,5;3,5\n", "line 2: '1.234' is not a number .*decimal mark"),
        ("1.250 2.250 3.250\n" * 100 + "1.250 2.250 3.2", "line 101: truncated file"),
        ("5\n1 2 3\n4 5 6\n", "declares 5 points.*holds 2"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 1: .*decimal marks"),
        ("1,50,2,05,3,25\n4,75,5,50,6,25\n", "both separators and decimal marks"),
        ('1,2,3,"two\nlines"\n4,5,6,"one"\n', "line 1: a quoted value"),
        ("665187,522,5648349,895,241,767\n", "both separators and decimal marks"),
        ("1.5 abc def\n1.5 2.5 3.5\n1.5 2.5 3.5\n", "line 1: 'abc' is not a number"),
        ("ncols 3\nnrows 1\ncellsize 1\n1 2 3\n", "Esri ASCII grid"),
        ("1 2\n3 4\n", "not a point cloud"),
        ("Dear reader,\nthis is a letter.\n", "not a point cloud"),
        ("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "mesh"),
        ("1\n1\n" + "0 0 0\n" * 4 + "0 0 0 1\n" * 5, "PTX"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_read_reports_line_and_cause_of_invalid_text(decode, text, message):
    with pytest.raises(FormatError, match=message):
        decode(text)


@pytest.mark.parametrize("pattern", ["{},{},{} 10 20 30", "{}, {}, {} 10 20 30", "({} {} {});10;20;30"])
def test_read_rejects_mixed_separators(pattern, decode):
    with pytest.raises(FormatError, match="line 1: mixed separators"):
        decode(make_rows(pattern))


def test_read_finds_height_column_in_windows_code_page(decode):
    data = "Rechtswert;Hochwert;Güte;Höhe\n" + make_rows("{};{};0.5;{}")
    assert decode(data.encode("cp1252")).positions.tolist() == POINTS


def test_read_warns_about_known_field_with_strings(decode):
    warnings = []
    decode("x,y,z,intensity\n" + make_rows('{},{},{},"1,20{n}"'), warnings=warnings)
    assert warnings == ["intensity is kept as text, because '1,201' is not a number"]


@settings(max_examples=300)
@given(
    dialect=st.sampled_from(
        [WHITESPACE_DIALECT, ParseDialect(","), ParseDialect(";", ","), ParseDialect(",", ","), ParseDialect(None, ",")]
    ),
    column_types=st.lists(st.sampled_from(ColumnType), min_size=2, max_size=2),
    cells=st.lists(
        st.tuples(
            *[st.sampled_from(["7", "-0", "1.5", "2,5", "1.234", "1e3", "", "NA", "nan", "é.a,b", str(2**60 + 1)])] * 2
        )
        | st.just(("#", "comment")),
        max_size=4,
    ),
)
def test_parse_table_bulk_matches_line_by_line(dialect, column_types, cells):
    quoted = '"{}"' if dialect.separator == "," else "{}"
    lines = [
        "# comment" if row[0] == "#" else (dialect.separator or " ").join(map(quoted.format, row)) for row in cells
    ]
    lines = [line for line in lines if line.strip()]

    def parse_or_get_error():
        try:
            table = parse_table(lines, range(len(lines)), column_types, dialect, lambda line: line.startswith("#"))
        except FormatError as error:
            return str(error)
        return [
            (values.dtype.kind, str((values + 0 if values.dtype.kind == "f" else values).tolist()))
            for values in table.columns
        ], table.non_data_lines

    bulk_result = parse_or_get_error()
    with mock.patch("pcclean.formats.ascii.parser._parse_in_bulk", return_value=None):
        assert parse_or_get_error() == bulk_result
