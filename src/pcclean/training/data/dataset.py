"""An endless stream of training batches, cut from ever new scenes."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pcclean.training.data.examples import Example, cut_example
from pcclean.training.data.scenes import DatasetConfig, Scene, make_scene

_SCENES_KEPT = 48


class PatchDataset(IterableDataset):
    def __init__(
        self, meshes: Sequence[Path], recipe: DatasetConfig, size: int, scene_uses: int, seed: Sequence[int]
    ) -> None:
        """Each scene gives about `scene_uses` patches."""
        self.meshes, self.recipe, self.size, self.scene_uses, self.seed = meshes, recipe, size, scene_uses, seed

    def __iter__(self) -> Iterator[Example]:
        worker = get_worker_info()
        if worker:
            threadpool_limits(1)
        rng = np.random.default_rng([*self.seed, worker.id if worker else 0])
        scenes: deque[Scene] = deque(maxlen=_SCENES_KEPT)
        made = cut = 0
        while True:
            cut += self.size
            while made * self.scene_uses < cut:
                scenes.append(make_scene(self.meshes, self.recipe, rng))
                made += 1
            chosen = np.resize(rng.permutation(len(scenes)), self.size)
            examples = [cut_example(scenes[index], self.recipe, rng) for index in chosen]
            yield {name: np.stack([example[name] for example in examples]) for name in examples[0]}

    def start(self, workers: int) -> Iterator[Example]:
        """The stream, made by this many other processes."""
        if not workers:
            return iter(self)
        # Arrays travel by pipe: tensors would need shared memory, of which containers have little.
        return iter(
            DataLoader(
                self, None, num_workers=workers, collate_fn=dict, multiprocessing_context="spawn", prefetch_factor=6
            )
        )


def generate_fixed_batches(
    meshes: Sequence[Path], recipe: DatasetConfig, size: int, count: int, seed: int, workers: int
) -> list[Example]:
    """The same `count` batches every time, whatever the number of workers."""
    streams = [PatchDataset(meshes, recipe, size, 3, (seed, index)) for index in range(count)]
    if not workers:
        return list(map(_first, streams))
    with ProcessPoolExecutor(min(workers, count), get_context("spawn"), threadpool_limits, (1,)) as pool:
        return list(pool.map(_first, streams))


def _first(batches: PatchDataset) -> Example:
    return next(iter(batches))
