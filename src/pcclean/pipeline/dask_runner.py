"""Run tasks on a Dask cluster. A task is serialized with all its data, so workers need no shared file system."""

import pickle
import ssl
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from pcclean import __version__
from pcclean.config import DEFAULT_TILING, DeviceName, ModelName, TilingConfig
from pcclean.errors import DeviceError, MissingExtraError, SchedulerError, WeightsError
from pcclean.inference.executor import limit_threads, open_patch_executor
from pcclean.networks.presets import Network
from pcclean.networks.weights import get_bundled_weights_path, load_network
from pcclean.outcome import ProgressCallback
from pcclean.pipeline.runner import ModelSpec, Task, TileRunner, trim_heap

try:
    import distributed
except ImportError as error:
    raise MissingExtraError("a scheduler", "cluster") from error

_CONNECT_TIMEOUT_SECONDS = 5
_NO_WORKERS_TIMEOUT_SECONDS = 30
"""Applies while tasks are in flight, so that a worker has time to restart."""
_TASKS_PER_THREAD = 2
_load_lock = threading.Lock()

# Tile payloads are large by design.
warnings.filterwarnings("ignore", "Sending large graph", module="distributed")
# A different Python version is a one-line error here.
warnings.filterwarnings("ignore", r"(?s)Mismatched versions found.*\| python ", module="distributed")


@dataclass(frozen=True)
class _SerializedModel:
    model_name: ModelName
    device: DeviceName
    fast: bool
    weights: bytes | None
    """None for the bundled weights, which every worker has."""
    bundled_digest: str


class DaskRunner(TileRunner):
    def __init__(
        self, client: distributed.Client, address: str, model: _SerializedModel, thread_count: int, tiling: TilingConfig
    ) -> None:
        super().__init__(thread_count, tiling)
        self._client, self._address, self._model = client, address, model
        self._no_workers_since: float | None = None

    def count_worker_threads(self) -> int:
        with self._wrap_cluster_errors():
            return sum(self._client.nthreads().values())

    def check_python_versions(self) -> None:
        """Raise unless the scheduler and the workers, which all unpickle code, run this process's Python version."""
        with self._wrap_cluster_errors():
            versions: Any = self._client.get_versions()
        expected = f"{sys.version_info.major}.{sys.version_info.minor}"
        processes = {f"the scheduler at {self._address}": versions["scheduler"]}
        processes |= {f"the worker {address}": worker for address, worker in versions["workers"].items()}
        for name, process in processes.items():
            actual = ".".join(process["host"]["python"].split(".")[:2])
            if actual != expected:
                raise SchedulerError(f"{name} runs Python {actual}: restart it with the client's, Python {expected}")

    def _get_max_in_flight(self) -> int:
        return max(1, _TASKS_PER_THREAD * self.count_worker_threads())

    def _submit_task(self, task: Task[Any], progress: ProgressCallback) -> Future[Any]:
        payload = pickle.dumps((_run_task, self._model, self.tiling, task), protocol=5)
        with self._wrap_cluster_errors():
            # The scheduler keeps the payload, and resubmits it to another worker if the first is lost.
            return self._client.get_executor(pure=False).submit(_make_entry_point(), payload)

    def _check_workers(self) -> None:
        now = time.monotonic()
        self._no_workers_since = None if self.count_worker_threads() else self._no_workers_since or now
        if self._no_workers_since and now - self._no_workers_since >= _NO_WORKERS_TIMEOUT_SECONDS:
            raise SchedulerError(f"the scheduler at {self._address} has lost all its workers")

    def _get_result(self, future: Future[Any]) -> Any:
        with self._wrap_cluster_errors():
            response = future.result()
        if isinstance(response, str):
            raise SchedulerError(
                f"a worker of {self._address} has {response}: install pcclean {__version__} on all workers"
            )
        result = pickle.loads(response)
        if isinstance(result, Exception):
            raise result
        return result

    @contextmanager
    def _wrap_cluster_errors(self) -> Iterator[None]:
        connection_error = SchedulerError(f"the connection to the scheduler at {self._address} was lost")
        if self._client.status != "running":
            raise connection_error
        try:
            yield
        except distributed.KilledWorker as error:
            raise DeviceError("every worker that ran one of the tiles died: give the workers more memory") from error
        except (OSError, CancelledError) as error:
            raise connection_error from error


@contextmanager
def open_dask_runner(
    model: ModelSpec, address: str, jobs: int | None, tiling: TilingConfig = DEFAULT_TILING
) -> Iterator[DaskRunner]:
    """Connect to the scheduler at `address`. `jobs` limits the local threads that tile and reassemble the cloud."""
    # This only validates the weights. Each worker selects its own device.
    load_network(model.model_name, model.weights, "cpu", model.fast)
    weights = None if model.weights is None else Path(model.weights).read_bytes()
    digest = _hash_bundled_weights()
    serialized = _SerializedModel(model.model_name, model.device, model.fast, weights, digest)
    with limit_threads(jobs) as thread_count, _connect_client(address) as client:
        runner = DaskRunner(client, address, serialized, thread_count, tiling)
        runner.check_python_versions()
        if not runner.count_worker_threads():
            raise SchedulerError(f"the scheduler at {address} has no workers: start some with dask worker {address}")
        yield runner


def check_cluster(model: ModelSpec, address: str) -> int:
    """Raise unless a worker of the scheduler at `address` can load `model`. Return the number of worker threads."""
    with open_dask_runner(model, address, None) as runner:
        list(runner.run_tasks([_do_nothing], 1, _do_nothing))
        return runner.count_worker_threads()


def _connect_client(address: str) -> distributed.Client:
    try:
        # Given an empty address, Dask would read one from its own configuration.
        distributed.comm.get_address_host_port(address)
        if address.startswith(("tls://", "wss://")) and not distributed.Security().tls_ca_file:  # type: ignore[attr-defined]
            raise SchedulerError(
                f"{address} needs a TLS configuration: set distributed.comm.tls.ca-file, client.cert and client.key "
                "in Dask's configuration"
            )
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (ssl.SSLError, FileNotFoundError, distributed.comm.core.FatalCommClosedError) as error:
        raise SchedulerError(f"the TLS configuration for {address} is invalid: {error.__cause__ or error}") from error
    except OSError as error:
        raise SchedulerError(f"no Dask scheduler responds at {address}") from error
    except ValueError as error:
        raise SchedulerError(f"scheduler must be an address such as tcp://host:8786, got {address!r}") from error


def _make_entry_point() -> Callable[[bytes], bytes | str]:
    """Return a function that is pickled by value, so that it runs on a worker with any version of pcclean or none.

    It returns the pickled result of a payload, or a string that names the worker's mismatched installation.
    """
    client_version = __version__

    def run_payload(payload: bytes) -> bytes | str:
        try:
            import pcclean
        except ImportError:
            return "no pcclean"
        if pcclean.__version__ != client_version:
            return f"pcclean {pcclean.__version__}"
        function, *arguments = pickle.loads(payload)
        return function(*arguments)

    return run_payload


def _run_task(model: _SerializedModel, tiling: TilingConfig, task: Task[Any]) -> bytes:
    """Run `task` on a worker. An exception is pickled like a result, so that the scheduler never unpickles it."""
    try:
        with _load_lock:
            network = _deserialize_network(model)
        with open_patch_executor(network, 1, None, tiling) as executor:
            return pickle.dumps(task(network, executor), protocol=5)
    except (DeviceError, WeightsError) as error:
        return pickle.dumps(type(error)(f"on the worker {distributed.get_worker().address}: {error}"))
    except Exception as error:
        return pickle.dumps(error)
    finally:
        trim_heap()


@lru_cache(maxsize=4)
def _deserialize_network(model: _SerializedModel) -> Network:
    # Custom weights run beside the bundled ones of the coarse levels.
    if _hash_bundled_weights() != model.bundled_digest:
        raise WeightsError("the bundled weights differ from the client's: install the same pcclean on both")
    if model.weights is None:
        return load_network(model.model_name, None, model.device, model.fast)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "weights.safetensors")
        path.write_bytes(model.weights)
        return load_network(model.model_name, path, model.device)


@cache
def _hash_bundled_weights() -> str:
    paths = sorted(get_bundled_weights_path("pd-refiner").parent.glob("*.safetensors"))
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _do_nothing(*_: object) -> None:
    """Return at once. As a task, this only makes a worker load the model."""
