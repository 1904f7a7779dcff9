"""The metrics for --json, --report, --reference and --mesh."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcclean import __version__, formats
from pcclean.attributes.frame import LocalFrame
from pcclean.cli import terminal
from pcclean.cli.batch.errors import JobError, convert_to_usage_error, wrap_errors
from pcclean.cli.batch.outputs import Job, OutputValidator
from pcclean.cli.batch.written import read_output, read_written_cloud
from pcclean.config import CoordinateMode, Normalization
from pcclean.errors import InputError
from pcclean.formats.mesh import read_mesh
from pcclean.formats.registry import select_output_format
from pcclean.geometry.mesh import Mesh
from pcclean.metrics.displacement import DisplacementStats
from pcclean.metrics.double_walls import detect_double_wall
from pcclean.metrics.projection import ProjectedIndex, project_mesh, select_frame
from pcclean.metrics.quality import list_double_wall_warnings
from pcclean.metrics.run import RunResult, summarize_run
from pcclean.metrics.statistics import Metrics, describe_double_wall, evaluate_index
from pcclean.reports.history import History
from pcclean.reports.preview import Scene
from pcclean.reports.writer import Report
from pcclean.storage.chunked import StoredCloud

if TYPE_CHECKING:
    from pcclean.cli.batch.stages import PendingOutput


class Evaluator:
    """Measures each cloud of a batch against one ground truth, which is read once, and accumulates the report."""

    def __init__(
        self,
        validator: OutputValidator,
        *,
        reference_path: Path | None,
        mesh_path: Path | None,
        report_path: Path | None,
        thread_count: int | None = None,
        coordinates: CoordinateMode = "auto",
        settings: Mapping[str, Any] | None = None,
        is_resuming: bool = False,
    ) -> None:
        """`settings` holds `command` and its options. With `is_resuming`, an earlier report is replaced."""
        self._validator, self._thread_count, self._coordinates = validator, thread_count, coordinates
        self._settings = {
            name: list(value) if isinstance(value, tuple) else value for name, value in (settings or {}).items()
        }
        self._report = self._reference = self._mesh = None
        self._history: History | None = None
        if report_path:
            with convert_to_usage_error():
                self._report = Report(report_path)
            with wrap_errors(report_path):
                if is_resuming and report_path.is_file() and not validator.is_input(report_path):
                    self._history = History(report_path)
                else:
                    validator.validate_path(report_path)
        if reference_path:
            with wrap_errors(reference_path):
                reference = formats.read_stored(reference_path)
                self._reference = ProjectedIndex(reference, None, thread_count)
                if not self._reference.valid_count:
                    raise InputError("the reference has no finite points")
        if mesh_path:
            with wrap_errors(mesh_path):
                self._mesh = read_mesh(mesh_path)

    def evaluate_cloud(self, name: str, cloud: StoredCloud, normalization: Normalization) -> Metrics:
        """Return the metrics of `cloud`, and add them to the report under `name`."""
        frame, warnings = select_frame(cloud, self._coordinates)
        reference, mesh = self._project_ground_truth(frame)
        with ProjectedIndex(cloud, frame, self._thread_count) as index:
            metrics = evaluate_index(index, reference, mesh, normalization)
            if reference is not None or mesh is not None:
                metrics["normalize"] = normalization
            metrics["double_wall"] = describe_double_wall(index, detect_double_wall(index))
            metrics["warnings"] = warnings + list_double_wall_warnings(metrics["double_wall"], index.unit)
            if self._report:
                self._report.add(name, metrics, Scene(index, reference=reference, mesh=mesh))
        return metrics

    def evaluate_run(self, pending: PendingOutput, stats: DisplacementStats, elapsed_seconds: float) -> Metrics:
        """Return the metrics of the job of `pending`, which has been written, and add them to the report."""
        result = RunResult(pending.output_cloud, pending.outcomes, stats, elapsed_seconds, tuple(pending.warnings))
        with read_written_cloud(pending.output_cloud, pending.job.output_path, pending.format_name) as written:
            return self._evaluate_output(pending.job.input.name, pending.input_cloud, written, result)

    def evaluate_skipped(self, job: Job) -> None:
        """Add the input of `job` and its existing output to the report. A failure is printed and reported."""
        if self._report is None or job.output_path is None:
            return
        try:
            with wrap_errors(job.input.name), job.input.read_cloud(lambda warning: None) as cloud:
                format_name = select_output_format(job.output_path, job.format_name, None).name
                with wrap_errors(job.output_path), read_output(job.output_path, format_name, cloud) as written:
                    self._evaluate_output(job.input.name, cloud, written, None)
        except JobError as error:
            terminal.print_message(f"note: skipped, and not measured: {error}")
            self.add_failure(job.input.name, f"skipped, and not measured: {error}")

    def add_failure(self, name: str, error: str) -> None:
        if self._report:
            self._report.add_failure(name, error)

    def write_report(self) -> Path | None:
        """Write the report and return its path, or return None if none was requested or it has no entries."""
        if self._report is None or self._report.is_empty:
            return None
        if self._history is None:
            self._validator.prepare_path(self._report.path)
        with wrap_errors(self._report.path):
            self._report.write()
        return self._report.path

    def _project_ground_truth(self, frame: LocalFrame | None) -> tuple[ProjectedIndex | None, Mesh | None]:
        if self._reference is not None and self._reference.frame != frame:
            with self._reference as previous:
                self._reference = ProjectedIndex(previous.source, frame, self._thread_count)
        return self._reference, project_mesh(self._mesh, frame)

    def _evaluate_output(
        self, name: str, input_cloud: StoredCloud, written_cloud: StoredCloud, result: RunResult | None
    ) -> Metrics:
        frame, _ = select_frame(input_cloud, self._coordinates)
        reference, mesh = self._project_ground_truth(frame)
        with (
            ProjectedIndex(input_cloud, frame, self._thread_count) as before,
            ProjectedIndex(written_cloud, frame, self._thread_count) as after,
        ):
            command = str(self._settings.get("command", "denoise"))
            summary = summarize_run(before, after, result, command=command, reference=reference, mesh=mesh)
            metrics = summary.metrics | {"skipped": result is None}
            if result:
                metrics |= {"settings": self._settings, "version": __version__}
            elif self._history:
                metrics |= self._history.get_run_metrics({"input": name} | metrics)
            if self._report:
                outcomes = result.outcomes if result else None
                scene = Scene(before, after, outcomes, summary.change, summary.double_wall, reference, mesh)
                self._report.add(name, metrics, scene)
        return metrics
