"""The optimizer step, and the transfer of batches to it without stalling a GPU."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from pcclean.training.checkpoint import TrainingState
from pcclean.training.data.examples import Example
from pcclean.training.losses.common import Batch

_GRAPH_WARMUP_STEPS = 2
_MAX_ECHO_RATIO = 3
"""The maximum number of repeated batches per new batch."""
_ECHO_BUFFER_SIZE = 64


class TrainStep:
    """One optimizer step, replayed from a CUDA graph if the objective's tensor shapes are static.

    A step is thousands of small kernels, and launching them from Python takes longer than running them.
    """

    def __init__(self, state: TrainingState) -> None:
        self._objective, self._optimizer = state.objective, state.optimizer
        self._device = state.optimizer.learning_rate.device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_batch: Batch = {}
        self._call_count = 0
        self._replay_events: deque[torch.cuda.Event] = deque()

    def __call__(self, arrays: Example) -> None:
        batch = move_to_device(arrays, self._device)
        self._call_count += 1
        is_capturable = self._device.type == "cuda" and self._objective.has_static_shapes
        if not is_capturable or self._call_count <= _GRAPH_WARMUP_STEPS:
            self._run_step(batch)
            return
        if self._graph is None:
            self._graph, self._static_batch = torch.cuda.CUDAGraph(), batch
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._run_step(self._static_batch)
        for name, values in batch.items():
            self._static_batch[name].copy_(values)
        self._graph.replay()
        # The host stays one step ahead: the GPU always has work, and the clock still measures finished steps.
        self._replay_events.append(torch.cuda.current_stream().record_event())
        if len(self._replay_events) > 1:
            self._replay_events.popleft().synchronize()

    def _run_step(self, batch: Batch) -> None:
        self._objective(batch)["loss"].backward()
        self._optimizer.step()


def move_to_device(arrays: Example, device: torch.device) -> Batch:
    """Convert a batch of `arrays` to tensors on `device`, without waiting for its queued work."""
    batch = {name: torch.from_numpy(values) for name, values in arrays.items()}
    if device.type == "cpu":
        return batch
    return {name: values.pin_memory().to(device, non_blocking=True) for name, values in batch.items()}


def echo_batches[Item](batches: Iterator[Item]) -> Iterator[Item]:
    """Yield each of the endless `batches`, and random recent ones while the next is not ready (data echoing)."""
    rng, recent = np.random.default_rng(0), deque[Item](maxlen=_ECHO_BUFFER_SIZE)
    echo_budget = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, batches)
        while True:
            if future.done() or not echo_budget:
                recent.append(future.result())
                future = pool.submit(next, batches)
                echo_budget = min(echo_budget + _MAX_ECHO_RATIO, _ECHO_BUFFER_SIZE)
                yield recent[-1]
            else:
                echo_budget -= 1
                yield recent[rng.integers(len(recent))]
