"""The errors that pcclean raises. Each message is one line that names the cause."""


class PccleanError(Exception):
    """The base class of every error that pcclean raises deliberately."""


class FormatError(PccleanError):
    """A file cannot be read or written."""


class InputError(PccleanError, ValueError):
    """A cloud or a parameter value is invalid."""


class WeightsError(PccleanError):
    """A weights file is missing, corrupt or for a different model."""


class DeviceError(PccleanError):
    """The requested device is unavailable or out of memory."""


class SchedulerError(DeviceError):
    """The Dask cluster is unreachable or unusable, so no further cloud can be processed on it."""


class MissingExtraError(PccleanError):
    """A feature requires an optional dependency."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f'{feature} needs the "{extra}" extra: run pip install ".[{extra}]" in the pcclean directory')
