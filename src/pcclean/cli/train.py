"""`pcclean train`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcclean.cli import terminal
from pcclean.cli.batch.errors import UsageError, convert_to_usage_error
from pcclean.cli.batch.outputs import OutputValidator
from pcclean.cli.options import DeviceOption, OverwriteOption, QuietOption
from pcclean.cli.process import import_torch
from pcclean.config import ModelName, get_resume_path, validate_minutes


def train(
    model_name: Annotated[ModelName, Argument(metavar="NETWORK", help="The network to train.", show_default=False)],
    output_path: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file for the best weights.")],
    mesh_directory: Annotated[
        Path | None,
        Option(
            "--meshes",
            exists=True,
            file_okay=False,
            metavar="DIR",
            help="Meshes to train on, besides generated shapes.",
        ),
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            "--preset",
            metavar="NAME",
            help="The network's size: default, paper, or for pd-refiner fast or paper-tiny. "
            "If omitted, the size of the --start or --resume file, or else default.",
        ),
    ] = None,
    minutes: Annotated[
        float, Option("--minutes", metavar="M", help="The total training time, including resumed runs.")
    ] = 60.0,
    resume_path: Annotated[
        Path | None, Option("--resume", metavar="FILE", help="Resume from a .resume file, or from its weights file.")
    ] = None,
    start_path: Annotated[Path | None, Option("--start", metavar="FILE", help="Weights to fine-tune.")] = None,
    device: DeviceOption = "auto",
    batch_size: Annotated[
        int | None, Option("--batch", min=1, max=65_536, metavar="N", help="Examples per step.")
    ] = None,
    worker_count: Annotated[
        int | None, Option("--workers", min=0, max=1024, metavar="N", help="Processes that generate examples.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option("--rate", min=1e-9, max=1, metavar="R", help="The peak learning rate.")
    ] = None,
    seed: Annotated[int, Option("--seed", min=0, max=2**32 - 1, metavar="N", help="The random seed.")] = 0,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
) -> None:
    """Train a network on your meshes or on generated shapes.

    \b
    Examples:
      pcclean train pd-refiner --meshes parts/ --minutes 30 -o parts.safetensors
      pcclean train pd-refiner --meshes parts/ --minutes 90 -o parts.safetensors --resume parts.safetensors
      pcclean denoise scan.ply --weights parts.safetensors

    The checkpoint for resuming an interrupted run is written next to the weights, with the suffix .resume.
    """
    if resume_path and start_path:
        raise UsageError("specify --resume or --start, not both")
    with convert_to_usage_error():
        validate_minutes(minutes)
    output_paths = output_path, get_resume_path(output_path)
    # A run may overwrite the files that it resumes from, but not those of another run.
    resumes_in_place = resume_path is not None and resume_path.resolve() in map(Path.resolve, output_paths)
    validator = OutputValidator([], [start_path], overwrite=overwrite or resumes_in_place)
    for path in output_paths:
        validator.validate_path(path)

    import_torch()
    from pcclean.training.trainer import TrainingConfig, train_network

    with convert_to_usage_error():
        config = TrainingConfig(
            model_name=model_name,
            output_path=output_path,
            mesh_directory=mesh_directory,
            preset=preset,
            minutes=minutes,
            resume_path=resume_path,
            start_path=start_path,
            device=device,
            batch_size=batch_size,
            worker_count=worker_count,
            learning_rate=learning_rate,
            seed=seed,
        )
    validator.prepare_path(output_path)
    train_network(config, (lambda line: None) if quiet else terminal.print_message)
