"""The `pcclean` application and its commands."""

from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from pcclean import __version__
from pcclean.cli import terminal
from pcclean.cli.batch.errors import UsageError, describe_error, is_out_of_memory
from pcclean.cli.denoise import denoise
from pcclean.cli.downsample import downsample
from pcclean.cli.info import info
from pcclean.cli.metrics import metrics
from pcclean.cli.process import EXIT_BROKEN_PIPE, EXIT_FAILURE, EXIT_USAGE, exit_if_signaled
from pcclean.cli.train import train
from pcclean.cli.upsample import upsample
from pcclean.errors import PccleanError


class _ErrorReportingCommand(TyperCommand):
    """A command that converts expected exceptions to a one-line message and an exit status."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            _exit_with_error(" ".join(error.format_message().split()), EXIT_USAGE)

    def invoke(self, ctx: Any) -> Any:
        terminal.route_logged_warnings(quiet=ctx.params.get("quiet", False))
        try:
            return super().invoke(ctx)
        except UsageError as error:
            _exit_with_error(str(error), EXIT_USAGE)
        except BrokenPipeError:
            raise typer.Exit(EXIT_BROKEN_PIPE) from None
        except Exception as error:
            if not (isinstance(error, PccleanError | OSError) or is_out_of_memory(error)):
                raise
            _exit_with_error(describe_error(error), EXIT_FAILURE)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    exit_if_signaled()
    terminal.print_error(message)
    raise typer.Exit(exit_status) from None


# Help is plain text, because importing rich would double its latency.
app = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (denoise, upsample, downsample, info, metrics, train):
    app.command(cls=_ErrorReportingCommand)(command)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"pcclean {__version__}")
        raise typer.Exit


@app.callback()
def pcclean(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Denoise, upsample and downsample point clouds, keeping every field of the file.

    \b
    Examples:
      pcclean denoise scan.laz              writes scan_denoised.laz
      pcclean upsample scan.ply --ratio 4   writes scan_upsampled.ply
      pcclean downsample scan.laz --spacing 0.05
      pcclean info scan.laz
      pcclean denoise --help
    """
