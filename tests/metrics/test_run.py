import numpy as np
import pytest
from reports.helpers import measure_run
from tiling.scenes import store_in_chunks

from pcclean.cloud import Header, PointCloud, select_rows
from pcclean.metrics.change import measure_change
from pcclean.metrics.pairing import pair_rows
from pcclean.outcome import Outcome

POINT_COUNT = 3000
IS_GROUND = np.arange(POINT_COUNT) % 4 == 0
IS_OUTLIER = np.arange(POINT_COUNT) % 100 == 1


@pytest.fixture(scope="module")
def forest():
    """Return a forest, and a result whose ground rose by 1 while its canopy sank so that the mean dZ is 0."""
    rng = np.random.default_rng(0)
    positions = rng.random((POINT_COUNT, 3)) * (40, 40, 5)
    positions[IS_GROUND, 2] = 0
    fields = {"classification": np.where(IS_GROUND, 2, 5), "gps_time": np.arange(POINT_COUNT) / 7}
    dz = np.where(IS_GROUND, 1, rng.normal(-1 / 3, 2, POINT_COUNT))
    outcome = Outcome(np.abs(dz), IS_OUTLIER, "cpu", noise_scale=0.25)
    return PointCloud(positions, fields), PointCloud(positions + dz[:, None] * (0, 0, 1), fields), outcome


def shuffle_as_copc(cloud):
    shuffled = select_rows(cloud, np.random.default_rng(0).permutation(len(cloud)))
    return PointCloud(shuffled.positions, shuffled.fields, Header(format="copc"))


def test_run_reports_class_shift_that_the_total_hides(forest):
    before, after, outcome = forest
    metrics = measure_run(before, after, [outcome]).metrics
    assert metrics["dz"]["mean"] == pytest.approx(0, abs=0.1)
    assert metrics["classes"]["2"] == {
        "points": 750,
        "dz": dict.fromkeys(("mean", "p05", "median", "p95"), 1),
        "displacement": dict.fromkeys(("median", "p95", "max"), 1),
        "outliers": 0,
    }
    assert (metrics["classes"]["5"]["outliers"], metrics["noise_scale"]) == (30, 0.25)
    assert metrics["warnings"][0] == "systematic shift: class 2 (ground) rose by 1 on average"


def test_run_reports_horizontal_shift_of_unclassified_cloud(denoise_run):
    (warning,) = measure_run(denoise_run.before, denoise_run.after + np.array([0.4, 0, 0])).metrics["warnings"]
    assert warning.startswith("systematic shift: the cloud moved by 0.4 in the direction (1.00, ")


def test_run_that_removes_unbiased_noise_has_no_warning(denoise_run):
    assert measure_run(denoise_run.before, denoise_run.after, [denoise_run.outcome]).metrics["warnings"] == []


def test_run_warns_that_large_smoothing_is_not_accuracy_unless_it_has_ground_truth(denoise_run, square_mesh):
    before = denoise_run.before * (1, 1, 4)
    (warning,) = measure_run(before, denoise_run.after).metrics["warnings"]
    assert warning.startswith("smoother is not more accurate")
    assert measure_run(before, denoise_run.after, mesh=square_mesh).metrics["warnings"] == []


def test_run_measures_rounded_and_reordered_output(forest):
    before, after, outcome = forest
    output = select_rows(PointCloud(after.positions + np.array([0, 0, 0.004]), after.fields), ~IS_OUTLIER)
    written = shuffle_as_copc(select_rows(after, ~IS_OUTLIER))
    metrics = measure_run(before, written, [outcome], output=output).metrics
    assert (metrics["pairing"], metrics["classes"]["2"]["dz"]["mean"]) == ("rows", 1)


def test_earlier_run_is_paired_by_fields_if_rows_differ(forest):
    before, after, _ = forest
    metrics = measure_run(before, shuffle_as_copc(select_rows(after, ~IS_OUTLIER))).metrics
    assert (metrics["pairing"], metrics["classes"]["2"]["dz"]["mean"], metrics["outliers"]) == ("fields", 1, None)


def test_earlier_run_without_identifying_fields_warns_about_nearest_pairing(denoise_run):
    before = PointCloud(denoise_run.clean, {"intensity": np.zeros(3600)})
    metrics = measure_run(
        before, PointCloud(denoise_run.clean[1:] - (0, 0, 0.25), {"intensity": np.zeros(3599)})
    ).metrics
    assert (metrics["pairing"], metrics["dz"]["median"]) == ("nearest", -0.25)
    assert metrics["warnings"][-1].startswith("unpaired rows")


def test_measure_change_bounds_its_sample_and_keeps_exact_counts_and_maxima(forest):
    before, after, outcome = forest
    outcomes = [Outcome(outcome.moved[rows], IS_OUTLIER[rows], "cpu") for rows in np.split(np.arange(POINT_COUNT), 3)]
    stored = store_in_chunks(before, 700)
    pairing = pair_rows(stored, store_in_chunks(select_rows(after, ~IS_OUTLIER), 450), outcomes)
    change = measure_change(stored, pairing, outcomes, sample_size=200)
    assert len(change.sample) == 200
    assert (change.sample.offsets[change.sample.classes == 2] == (0, 0, 1)).all()
    assert change.extremes.lengths == pytest.approx([1, outcome.moved[~IS_OUTLIER].max()])
    assert (change.class_counts, change.outlier_counts) == ({2: 750, 5: 2250}, {5: 30})
    np.testing.assert_array_equal(change.outlier_positions, before.positions[IS_OUTLIER])
