"""Evaluate `pcclean denoise` on the PU-Net test set, against published results and the classical peers."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

from common import DENOISE_VARIANTS, Clouds, Rows, create_parser, print_table, run_pcclean, run_sections, tune_peer
from peers import PEERS
from punet import compute_chamfer, compute_p2f, load_published_clouds, make_noisy_clouds

CASES = [(thousands, noise_percent) for thousands in (10, 50) for noise_percent in (1, 2, 3)]
# Table 1 of the PD-Refiner paper.
PUBLISHED_BY_METHOD = {
    "IterativePFN": (20.56, 30.43, 42.41, 6.05, 8.03, 19.71),
    "PD-Refiner tiny": (18.27, 25.87, 33.74, 4.93, 7.15, 14.58),
    "PD-Refiner": (17.54, 24.44, 30.77, 4.66, 6.53, 12.28),
}


def build_header(cases: list[tuple[int, int]]) -> list[str]:
    return ["", *(f"{thousands}k {noise_percent}%" for thousands, noise_percent in cases)]


def evaluate_command(command: str, inputs: list[Clouds], compute_error: Callable[[Clouds], float]) -> list[str]:
    """Return a table row with the error of `pcclean COMMAND` on each set of clouds in `inputs`."""
    return [f"`{command}`", *(f"{compute_error(run_pcclean(clouds, command)):.2f}" for clouds in inputs)]


def evaluate_peer(peer: str, inputs: list[Clouds], compute_error: Callable[[Clouds], float]) -> list[str]:
    """Return table cells with the lowest error of `peer`, and its parameter, on each set of clouds in `inputs`."""
    return ["{:.2f} ({})".format(*tune_peer(peer, clouds, compute_error)) for clouds in inputs]


def benchmark_published(_: Namespace) -> None:
    inputs = [load_published_clouds(*case) for case in CASES]

    def iter_rows() -> Rows:
        yield ["input", *(f"{compute_chamfer(clouds):.2f}" for clouds in inputs)]
        for command in ("denoise", "denoise --fast"):
            yield evaluate_command(command, inputs, compute_chamfer)
        for method, errors in PUBLISHED_BY_METHOD.items():
            yield [f"*{method}, as published*", *(f"{error:.2f}" for error in errors)]

    print_table("Chamfer distance x1e-5", build_header(CASES), iter_rows())


def benchmark_peers(_: Namespace) -> None:
    cases = [(10, 0), (10, 1), (10, 2)]
    inputs = [make_noisy_clouds(*case) for case in cases]

    def iter_rows() -> Rows:
        yield ["input", *(f"{compute_p2f(clouds):.2f}" for clouds in inputs)]
        for command in DENOISE_VARIANTS:
            yield evaluate_command(command, inputs, compute_p2f)
        for peer in PEERS:
            yield [peer, "", *evaluate_peer(peer, inputs[1:], compute_p2f)]

    print_table("P2F x1e-3", build_header(cases), iter_rows())


def benchmark_dense(_: Namespace) -> None:
    """Use every fourth shape, because tuning APSS on 50,000 points takes a minute per shape."""
    cases, compute_error = [(50, 1), (50, 2)], partial(compute_p2f, stride=4)
    inputs = [make_noisy_clouds(*case)[::4] for case in cases]

    def iter_rows() -> Rows:
        for command in DENOISE_VARIANTS:
            yield evaluate_command(command, inputs, compute_error)
        yield ["MeshLab APSS", *evaluate_peer("MeshLab APSS", inputs, compute_error)]

    print_table("P2F x1e-3, on five shapes", build_header(cases), iter_rows())


if __name__ == "__main__":
    run_sections(create_parser(__doc__), benchmark_published, benchmark_peers, benchmark_dense)
