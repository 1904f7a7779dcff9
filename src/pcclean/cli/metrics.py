"""`pcclean metrics`"""

from functools import partial
from typing import Annotated

from typer import Option

from pcclean.cli.batch.errors import UsageError
from pcclean.cli.batch.inputs import find_inputs
from pcclean.cli.batch.outputs import OutputValidator
from pcclean.cli.batch.runner import measure_inputs
from pcclean.cli.options import (
    InputOptions,
    JsonOption,
    MeshOption,
    OverwriteOption,
    ReferenceOption,
    ReportOption,
    expand_options,
)
from pcclean.config import Normalization


@expand_options
def metrics(
    options: InputOptions,
    *,
    reference_path: ReferenceOption = None,
    mesh_path: MeshOption = None,
    normalization: Annotated[
        Normalization,
        Option("--normalize", help="Scale distances as if the ground truth filled the unit sphere or the unit box."),
    ] = "none",
    as_json: JsonOption = False,
    report_path: ReportOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Measure a cloud, alone or against a reference cloud or a mesh.

    \b
    Examples:
      pcclean metrics scan_denoised.ply --reference clean.ply
      pcclean metrics scan_denoised.ply --mesh model.obj --normalize sphere --json
      pcclean metrics results/ --reference clean.ply --report scores.csv

    Every cloud gets its spacing, evenness and estimated noise. A reference adds the Chamfer and Hausdorff
    distances and the F-score; a mesh adds P2F and P2M.
    """
    if normalization != "none" and not (reference_path or mesh_path):
        raise UsageError("--normalize requires --reference or --mesh")
    inputs = find_inputs(options, excluded_paths=[report_path])

    from pcclean.cli.batch.evaluation import Evaluator

    validator = OutputValidator(inputs, [reference_path, mesh_path], overwrite=overwrite)
    evaluator = Evaluator(
        validator,
        reference_path=reference_path,
        mesh_path=mesh_path,
        report_path=report_path,
        coordinates=options.coordinates,
    )
    measure = partial(evaluator.evaluate_cloud, normalization=normalization)
    measure_inputs(inputs, measure, as_json=as_json, evaluator=evaluator)
