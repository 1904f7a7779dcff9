"""Read an output back, so that its metrics describe the file and not the cloud before rounding."""

from pathlib import Path

from pcclean import formats
from pcclean.cli.batch.outputs import is_device
from pcclean.formats.registry import FORMATS
from pcclean.formats.text.header import TextHeader
from pcclean.storage.chunked import StoredCloud
from pcclean.storage.temporary import open_temporary_file


def read_written_cloud(output_cloud: StoredCloud, path: Path | None, format_name: str) -> StoredCloud:
    """Return `output_cloud` as it was written to `path`. For a pipe, it is encoded again into a temporary file."""
    if not len(output_cloud):
        return StoredCloud.from_cloud(output_cloud.get_schema())
    if path and not is_device(path):
        return read_output(path, format_name, output_cloud)
    with open_temporary_file() as file:
        formats.write(output_cloud, file, format=format_name)
        file.seek(0)
        return formats.read_stored(file, format=format_name, columns=_find_axis_columns(output_cloud, format_name))


def read_output(path: Path, format_name: str, source: StoredCloud) -> StoredCloud:
    """Read the file at `path`, which was written from a cloud with the header of `source`."""
    return formats.read_stored(path, format=format_name, columns=_find_axis_columns(source, format_name))


def _find_axis_columns(source: StoredCloud, format_name: str) -> list[int] | None:
    """Return the column numbers of x, y and z in a text output, which the reader would otherwise have to infer."""
    if FORMATS[format_name].module != "text":
        return None
    if not (isinstance(source.header, TextHeader) and source.header.is_compatible_with(format_name)):
        return [1, 2, 3]
    axes = [column.axis for column in source.header.column_formats]
    return [axes.index(axis) + 1 for axis in range(3)]
