import io
import struct
from dataclasses import replace

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from pcclean.attributes.outliers import flag_outliers
from pcclean.attributes.transfer import replace_positions
from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.formats import DataLossWarning

UTM = 'PROJCS["WGS 84 / UTM zone 32N",GEOGCS["WGS 84"]]'
LAYOUTS = [("1.1", 1), ("1.2", 0), ("1.2", 3), ("1.3", 5), ("1.4", 2), ("1.4", 6), ("1.4", 8), ("1.4", 10), ("1.5", 9)]


def make_las_file(version="1.4", point_format=7, count=200, compress=False, vlrs=(), evlrs=(), extras=(), origin=5e5):
    """Return a LAS or LAZ file with random bytes in every field."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.full(3, 0.01), np.array([origin, origin, 0])
    header.file_source_id, header.system_identifier = 42, "a scanner"
    header.add_extra_dims(list(extras))
    header.vlrs.extend(vlrs)
    rng = np.random.default_rng(0)
    array = rng.integers(0, 120, count * header.point_format.size, np.uint8).view(header.point_format.dtype())
    array["X"], array["Y"], array["Z"] = rng.integers(0, 1000, (3, count))
    las = laspy.LasData(header, laspy.PackedPointRecord(array, header.point_format))
    las.evlrs = VLRList(evlrs)
    stream = io.BytesIO()
    backend = laspy.LazBackend.Laszip if point_format > 8 else laspy.LazBackend.Lazrs
    las.write(stream, do_compress=compress, laz_backend=backend if compress else None)
    return stream.getvalue()


def read_with_laspy(data):
    return laspy.read(data, laz_backend=laspy.LazBackend.Laszip)


def patch_bytes(data, offset, struct_format, *values):
    result = bytearray(data)
    struct.pack_into(struct_format, result, offset, *values)
    return bytes(result)


def make_wkt_vlr(text):
    return laspy.VLR("LASF_Projection", 2112, "", text.encode() + b"\0")


@pytest.mark.parametrize(("version", "point_format"), LAYOUTS)
def test_las_round_trips_byte_for_byte_through_laz(encode, decode, version, point_format):
    extras = [
        laspy.ExtraBytesParams("amplitude", "u2", "in decibels", scales=np.array([0.01]), offsets=np.array([5.0])),
        laspy.ExtraBytesParams("id", "u8"),
        laspy.ExtraBytesParams("triple", "3i2"),
    ]
    evlrs = [laspy.VLR("maker", 2, "long", bytes(70_000))] * (version >= "1.4")
    data = make_las_file(version, point_format, vlrs=[laspy.VLR("maker", 1, "own", b"abc")], evlrs=evlrs, extras=extras)
    cloud = decode(data)
    np.testing.assert_array_equal(cloud.positions, read_with_laspy(data).xyz)
    np.testing.assert_array_equal(cloud.fields["amplitude"], read_with_laspy(data)["amplitude"])
    assert encode(cloud) == data
    compressed = encode(cloud, "laz")
    assert read_with_laspy(compressed).points.array.tobytes() == read_with_laspy(data).points.array.tobytes()
    assert encode(decode(compressed), "las") == data


def test_las_preserves_version_1_0_and_non_ascii_names(encode, decode):
    data = patch_bytes(patch_bytes(make_las_file("1.1", 1), 25, "B", 0), 58, "4s", b"caf\xe9")
    assert encode(decode(data)) == data


def test_las_1_3_header_points_to_waveform_record(encode, decode):
    data = make_las_file("1.3", 4)
    record = struct.pack("<H16sHQ32s", 0, b"LASF_Spec", 65535, 5, b"") + b"waves"
    data = patch_bytes(patch_bytes(data, 227, "<Q", len(data)), 6, "<H", 2) + record
    written = encode(decode(data).take(range(50)))
    assert written[read_with_laspy(written).header.start_of_waveform_data_packet_record :] == record


def test_write_omits_copc_index_with_warning(encode, decode):
    data = make_las_file(compress=True, vlrs=[laspy.VLR("cope", 1, "", bytes(160))], evlrs=[make_wkt_vlr(UTM)])
    warnings = []
    written = encode(decode(data.replace(b"cope", b"copc")), "laz", warnings)
    assert b"copc" not in written
    assert decode(written).header.crs == "WGS 84 / UTM zone 32N"
    assert "COPC" in warnings[0]


def test_write_appends_new_fields_after_undocumented_bytes(encode, decode):
    data = make_las_file(extras=[laspy.ExtraBytesParams("secret", "u4")]).replace(b"LASF_Spec", b"LASF_Else")
    cloud = decode(data).with_field("displacement", np.linspace(0, 1, 200, dtype="f4"))
    las = read_with_laspy(encode(cloud))
    np.testing.assert_array_equal(las["displacement"], cloud.fields["displacement"], strict=True)
    np.testing.assert_array_equal(las["ExtraBytes"], read_with_laspy(data)["ExtraBytes"])


@pytest.mark.parametrize(("displacement", "keeps_scale"), [(0.05, True), (0.003, False)])
def test_quantize_refines_scale_only_for_small_displacements(encode, decode, displacement, keeps_scale):
    cloud, warnings = decode(make_las_file()), []
    shifts = np.random.default_rng(0).normal(0, displacement, (200, 3))
    shifts[:50] = 0
    las = read_with_laspy(encode(replace_positions(cloud, cloud.positions + shifts), warnings=warnings))
    assert (las.header.scales == 0.01).all() == keeps_scale == (not warnings)
    np.testing.assert_allclose(las.xyz, cloud.positions + shifts, rtol=0, atol=displacement / 5)
    np.testing.assert_allclose(las.xyz[:50], cloud.positions[:50], rtol=0, atol=1e-9)


def test_quantize_moves_offset_to_avoid_overflow(encode, decode):
    cloud, warnings = decode(make_las_file()), []
    translated = replace(cloud, positions=cloud.positions + 1e9)
    np.testing.assert_allclose(
        read_with_laspy(encode(translated, warnings=warnings)).xyz, translated.positions, rtol=0, atol=1e-6
    )
    assert "offset" in warnings[0]


def test_write_omits_non_finite_points_with_warning(encode):
    warnings = []
    las = read_with_laspy(encode([[0.0012, 0.0034, 0], [np.nan, 0, 0]], "las", warnings))
    np.testing.assert_allclose(las.xyz, [[0.0012, 0.0034, 0]])
    assert "1 are omitted" in warnings[0]


def test_conversion_uses_standard_dimensions_only_if_values_fit(encode):
    fields = {"Intensity": [-2048, 2047], "scalar_Classification": [2.0, 40.0], "user_data": [0, 300], "n" * 40: [1, 2]}
    warnings = []
    las = read_with_laspy(encode(PointCloud(np.eye(3)[:2], fields), "las", warnings))
    assert las.intensity.tolist() == [0, 65535]
    assert las.original_intensity.tolist() == [-2048, 2047]
    assert las.classification.tolist() == [2, 40]
    assert las.original_user_data.tolist() == [0, 300]
    assert las["n" * 29].tolist() == [1, 2]
    assert len(warnings) == 3


def test_write_stores_outliers_as_class_7_in_las_and_as_field_in_ply(encode, decode):
    mask, data = np.arange(200) < 3, make_las_file()
    flagged = flag_outliers(decode(data), mask)
    assert len(encode(flagged)) == len(data)
    assert (read_with_laspy(encode(flagged)).classification[:3] == 7).all()
    np.testing.assert_array_equal(decode(encode(flagged, "ply")).fields["outlier"], mask)
    converted = read_with_laspy(encode(flag_outliers(PointCloud(flagged.positions), mask), "las"))
    np.testing.assert_array_equal(converted.classification == 7, mask)


def test_write_rejects_value_outside_dimension_range(encode, decode):
    with pytest.raises(FormatError, match="classification"):
        encode(decode(make_las_file("1.2", 3)).with_field("classification", np.full(200, 40)))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("count", [0, 202, 10_000_000, 4 * 10**9])
def test_read_rejects_incorrect_point_count(decode, capfd, compress, count):
    with pytest.raises(FormatError, match=r"invalid header|truncated"):
        decode(patch_bytes(make_las_file(compress=compress, evlrs=[make_wkt_vlr(UTM * 9)]), 247, "<Q", count))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("point_format", [3, 7])
@pytest.mark.parametrize("count", [150, 199, 201])
def test_read_rejects_slightly_incorrect_laz_point_count(decode, point_format, count):
    with pytest.raises(FormatError, match=f"{count} points"):
        decode(patch_bytes(make_las_file("1.4", point_format, compress=True), 247, "<Q", count))


def test_read_rejects_corrupt_laz_layer_size(decode):
    data = make_las_file("1.4", 6, compress=True)
    first_layer = read_with_laspy(data).header.offset_to_point_data + 8 + 30 + 4
    with pytest.raises(FormatError, match="shorter than its layers"):
        decode(patch_bytes(data, first_layer, "<I", 2**32 - 1))


def test_laz_round_trips_multiple_chunks(encode, decode, assert_same_cloud):
    for point_format in (1, 6):
        cloud = decode(make_las_file("1.4", point_format)).take(np.arange(100_001) % 200)
        assert_same_cloud(decode(encode(cloud, "laz")), cloud)


def test_read_rejects_incorrect_vlr_count(decode):
    with pytest.raises(FormatError, match="200000 VLRs"):
        decode(patch_bytes(make_las_file(), 100, "<I", 200_000))


def test_read_rejects_truncation_at_record_boundary(decode):
    with pytest.raises(FormatError, match=r"truncated.*200 points but the file holds 150"):
        decode(make_las_file("1.2", 0)[: -50 * 20])


@pytest.mark.parametrize(("field_offset", "message"), [(96, "point data offset 7 is"), (235, "EVLR offset 7 precedes")])
def test_read_error_names_invalid_offset(decode, field_offset, message):
    with pytest.raises(FormatError, match=message):
        decode(patch_bytes(make_las_file(evlrs=[make_wkt_vlr(UTM)]), field_offset, "<I", 7))


@pytest.mark.parametrize("point_format", [6, 7])
def test_read_decodes_laz_items_of_version_4(decode, assert_same_cloud, point_format):
    # With one scanner channel, versions 3 and 4 have the same bytes.
    las = read_with_laspy(make_las_file("1.4", point_format))
    las.scanner_channel = np.zeros(200, "u1")
    las.write(stream := io.BytesIO(), do_compress=True)
    data = patched = stream.getvalue()
    items_offset = data.index(b"laszip encoded") + 52 + 34
    for index in range(data[items_offset - 2]):
        patched = patch_bytes(patched, items_offset + 6 * index + 4, "<H", 4)
    assert_same_cloud(decode(patched), decode(data))


@pytest.mark.parametrize(
    ("dtype", "no_data", "scale"),
    [("i2", -32768, 0.01), ("u2", 65535, None), ("u8", 2**64 - 1, None), ("f8", -9999, None)],
)
def test_no_data_is_read_as_nan_and_written_back(encode, decode, dtype, no_data, scale):
    scaling = {"scales": np.array([scale]), "offsets": np.zeros(1)} if scale else {}
    extra = laspy.ExtraBytesParams("height", dtype, no_data=np.array([no_data], dtype), **scaling)
    las, stream = read_with_laspy(make_las_file(extras=[extra])), io.BytesIO()
    las.points.array["height"] = np.arange(200)
    las.points.array["height"][::10] = no_data
    las.write(stream)
    cloud = decode(stream.getvalue())
    expected = np.where(np.arange(200) % 10, np.arange(200) * (scale or 1), np.nan)
    np.testing.assert_array_equal(decode(encode(cloud, "csv")).fields["height"], expected)
    assert encode(cloud) == stream.getvalue()


def test_refitted_normals_keep_their_scaled_type(encode, decode):
    scaling = {"scales": np.array([1 / 127]), "offsets": np.zeros(1)}
    data = make_las_file(extras=[laspy.ExtraBytesParams(f"Normal{axis}", "i1", "unit", **scaling) for axis in "XYZ"])
    cloud, warnings = decode(data).with_field("NormalZ", np.linspace(-1, 1.005, 200)), []
    written = encode(replace(cloud, tolerance=1.0), warnings=warnings)
    offset = read_with_laspy(data).header.offset_to_point_data
    assert (written[375:offset], len(written), warnings) == (data[375:offset], len(data), [])
    np.testing.assert_allclose(read_with_laspy(written)["NormalZ"], cloud.fields["NormalZ"], atol=0.0051)
    np.testing.assert_array_equal(read_with_laspy(encode(cloud, warnings=warnings))["NormalZ"], cloud.fields["NormalZ"])
    assert "NormalZ is written as float64" in warnings[0]


@pytest.mark.parametrize(("time", "expected"), [(3.5e8, 1), (-2e7, 1), (245_380.0, 0)])
@pytest.mark.parametrize("format", ["las", "copc"])
def test_conversion_sets_gps_time_type(encode, time, expected, format):
    las = read_with_laspy(encode(PointCloud(np.eye(3), {"GpsTime": np.full(3, time)}), format))
    assert las.header.global_encoding.gps_time_type == expected
    assert las.gps_time.tolist() == [time] * 3


@pytest.mark.parametrize(
    ("name", "value", "point_format"),
    [("classification", 31, 0), ("classification", 64, 6), ("return_number", 9, 6), ("overlap", 1, 6)],
)
def test_conversion_selects_point_format_that_fits(encode, name, value, point_format):
    warnings = []
    cloud = PointCloud(np.eye(3), {"ScanAngleRank": [-12.0, 0, 30], name: np.full(3, float(value))})
    las = read_with_laspy(encode(cloud, "las", warnings))
    assert (las.point_format.id, list(las[name]), warnings) == (point_format, [value] * 3, [])
    assert list(las.scan_angle * 0.006 if point_format else las.scan_angle_rank) == pytest.approx([-12, 0, 30])
    assert (np.array(las.return_number) <= np.array(las.number_of_returns)).all()


def test_conversion_keeps_classes_that_outlier_flags_replace(encode):
    las = read_with_laspy(encode(PointCloud(np.eye(3), {"class": [6, 18, 2], "outlier": [1, 1, 0]}), "las"))
    assert (list(las.classification), list(las.original_classification)) == ([7, 18, 2], [6, 18, 2])


def test_only_warnings_about_dropped_content_are_data_loss_warnings(encode):
    warnings = []
    encode(PointCloud(np.eye(3), {"label": ["a", "b", "c"], "user_data": [0, 0, 300]}), "las", warnings)
    assert ["label" in warning for warning in warnings if isinstance(warning, DataLossWarning)] == [True]
    assert len(warnings) == 2


def test_read_decodes_chunked_laz_items_of_version_1(decode, assert_same_cloud):
    # The first point of a chunk is stored raw in every version.
    data = patched = make_las_file("1.2", 3, count=1, compress=True)
    items_offset = data.index(b"laszip encoded") + 52 + 34
    for index in range(data[items_offset - 2]):
        patched = patch_bytes(patched, items_offset + 6 * index + 4, "<H", 1)
    assert_same_cloud(decode(patched), decode(data))
