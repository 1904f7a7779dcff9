"""The options and output validation of `train`."""

from pathlib import Path

import pytest
from cli.harness import read_all_files

from pcclean.training.trainer import TrainingConfig


@pytest.fixture
def train_calls(monkeypatch):
    train_calls = []

    def train_network(config, log):
        train_calls.append(config)
        log("step 1")
        config.output_path.write_text("new weights")

    monkeypatch.setattr("pcclean.training.trainer.train_network", train_network)
    return train_calls


def test_train_passes_options_to_trainer(run_cli, train_calls):
    Path("parts").mkdir()
    result = run_cli(
        "train ounet -o new/w.safetensors --meshes parts --preset paper --minutes 2.5 --start old.safetensors"
        " --device cpu --batch 4 --workers 0 --rate 0.001 --seed 7"
    )
    expected = TrainingConfig(
        "ounet",
        Path("new/w.safetensors"),
        mesh_directory=Path("parts"),
        preset="paper",
        minutes=2.5,
        start_path=Path("old.safetensors"),
        device="cpu",
        batch_size=4,
        worker_count=0,
        learning_rate=0.001,
        seed=7,
    )
    assert train_calls == [expected]
    assert (result.stdout, result.stderr) == ("", "step 1\n")


def test_train_defaults_match_training_config(run_cli, train_calls):
    run_cli("train ounet -o w.safetensors")
    assert train_calls == [TrainingConfig("ounet", Path("w.safetensors"))]


@pytest.mark.parametrize("existing", ["w.safetensors", "w.safetensors.resume"])
@pytest.mark.parametrize("overwrite_option", ["--overwrite", "--resume w.safetensors"])
def test_train_overwrites_previous_run_only_on_request(run_cli, train_calls, existing, overwrite_option):
    Path(existing).write_text("trained weights")
    assert "already exists" in run_cli("train pd-refiner -o w.safetensors", status=1).stderr
    run_cli("train pd-refiner -o w.safetensors --resume another.safetensors", status=1)
    assert read_all_files() == {existing: b"trained weights"}
    run_cli(f"train pd-refiner -o w.safetensors {overwrite_option}")
    assert len(train_calls) == 1


def test_train_never_overwrites_initial_weights(run_cli, train_calls):
    Path("w.safetensors").write_text("trained weights")
    run_cli("train ounet -o w.safetensors --start w.safetensors --overwrite", status=1)
    assert train_calls == []


@pytest.mark.parametrize(
    "options", ["--minutes 0", "--preset paper-tiny", "--minutes inf", "--meshes missing", "--resume a --start b"]
)
def test_train_rejects_invalid_usage_before_training(run_cli, train_calls, options):
    run_cli(f"train ounet -o w.safetensors {options}", status=2)
    assert train_calls == []
