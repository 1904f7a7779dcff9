"""`pcclean info`"""

from functools import partial
from typing import TYPE_CHECKING, Any

from pcclean.cli.batch.inputs import find_inputs
from pcclean.cli.batch.runner import measure_inputs
from pcclean.cli.options import InputOptions, JsonOption, expand_options
from pcclean.config import CoordinateMode

if TYPE_CHECKING:
    from pcclean.storage.chunked import StoredCloud


@expand_options
def info(options: InputOptions, *, as_json: JsonOption = False) -> None:
    """Show a cloud's point count, bounds, fields, CRS, spacing and noise.

    \b
    Examples:
      pcclean info scan.laz
      pcclean info scans/ --json
      cat scan.ply | pcclean info
    """
    measure_inputs(find_inputs(options), partial(_describe_input, options.coordinates), as_json=as_json)


def _describe_input(coordinates: CoordinateMode, _name: str, cloud: StoredCloud) -> dict[str, Any]:
    from pcclean.metrics.statistics import describe_cloud

    return {"format": cloud.header and cloud.header.format, **describe_cloud(cloud, coordinates)}
