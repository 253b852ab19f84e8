"""Every exception that zeropp raises on purpose."""


class ZeroppError(Exception):
    """The base of zeropp's exceptions."""


class ConfigError(ZeroppError, ValueError):
    """A config cannot be read, contradicts itself or asks for something unsupported."""


class UsageError(ZeroppError, RuntimeError):
    """A call, model or optimizer that the engine cannot serve as it stands."""


class RankError(ZeroppError, RuntimeError):
    """Ranks disagree on what to do next, or one of them stopped answering."""


class CheckpointError(ZeroppError, RuntimeError):
    """A checkpoint cannot be written, or is not one that can be loaded here."""


class ZeRORuntimeException(ZeroppError):
    """Offload was asked for with an optimizer that is not made for the CPU."""


class UntestedOptimizerError(ZeroppError, AssertionError):
    """An optimizer needs `zero_allow_untested_optimizer`; DeepSpeed asserts here."""
