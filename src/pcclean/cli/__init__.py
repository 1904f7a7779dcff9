"""The command line, with one module per command. numpy and torch are imported only once a command needs them."""

from pcclean.cli.process import handle_signals, skip_interpreter_teardown


def main() -> None:
    with skip_interpreter_teardown(), handle_signals():
        from pcclean.cli.app import app

        app(prog_name="pcclean")
