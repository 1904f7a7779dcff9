"""Average fine-tuned weights with the weights that their run started from, or with another run from that start.

A short run on new data costs some accuracy on the old. The average keeps most of both.

python -m pcclean.training.average NETWORK START_FILE FINE_TUNED_FILE OUTPUT_FILE FINE_TUNED_FRACTION
"""

import sys
from dataclasses import replace
from pathlib import Path

from pcclean.networks.weights import read_weights, write_weights


def average_weights(
    model_name: str, start_path: Path, tuned_path: Path, output_path: Path, tuned_fraction: float
) -> None:
    """Write the weighted mean of two networks of one architecture, with the training record of `tuned_path`.

    PD-Refiner's edge-weight network is always that of `start_path`, because its weights at edges fall with further
    training.
    """
    start, tuned = read_weights(start_path, model_name), read_weights(tuned_path, model_name)
    tensors = {
        name: tensor.lerp(start.tensors[name], 1 - tuned_fraction if name.startswith("network.") else 1)
        for name, tensor in tuned.tensors.items()
    }
    write_weights(replace(tuned, tensors=tensors), output_path)


if __name__ == "__main__":
    start_file, tuned_file, output_file = map(Path, sys.argv[2:5])
    average_weights(sys.argv[1], start_file, tuned_file, output_file, float(sys.argv[5]))
