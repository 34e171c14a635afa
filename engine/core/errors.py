"""Mistakes that a user can mend. The command line prints these without a traceback."""


class DgcytofError(Exception):
    """Its message names the file or setting, the cause and the fix."""


class InputError(DgcytofError):
    """A data file, sheet or model that cannot be used as it is."""


class SettingsError(DgcytofError):
    """An unknown setting, or a value that it cannot take."""


class OutputError(DgcytofError):
    """The output directory is occupied, locked, full or not writable."""


class DeviceError(DgcytofError):
    """The GPU is missing, or disagrees with the CPU."""
