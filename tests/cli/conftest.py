import shlex

import pytest
from cli.harness import fake_denoise
from typer.testing import CliRunner

import pcclean
from pcclean.cli.app import app


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli():
    """Return a function that runs a command line in this process and asserts its exit status."""

    def run_cli(command_line, *arguments, status=0, stdin=None):
        argv = [*shlex.split(command_line), *map(str, arguments)]
        result = CliRunner().invoke(app, argv, input=stdin, catch_exceptions=False, prog_name="pcclean")
        assert status is None or result.exit_code == status, result.stderr
        return result

    return run_cli


@pytest.fixture
def network_calls(monkeypatch):
    """Replace the networks with `fake_denoise`, and record each call as ("load", *args) or ("clean", kwargs)."""
    calls = []

    def clean(cloud, *, progress, on_done, **kwargs):
        calls.append(("clean", kwargs))
        return fake_denoise(cloud, progress=progress, on_done=on_done)

    monkeypatch.setitem(vars(pcclean), "denoise", clean)
    monkeypatch.setitem(vars(pcclean), "upsample", clean)
    monkeypatch.setattr("pcclean.networks.weights.load_network", lambda *arguments: calls.append(("load", *arguments)))
    return calls
