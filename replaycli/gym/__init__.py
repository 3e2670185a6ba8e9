"""`Recorder`: a gymnasium wrapper that writes each transition to a file. Only this package needs gymnasium."""

try:
    from replaycli.gym.recorder import Recorder
except ModuleNotFoundError as error:
    if error.name != "gymnasium":
        raise
    raise ModuleNotFoundError('replaycli.gym needs gymnasium: pip install "replaycli[gym]"', name="gymnasium") from None

__all__ = ["Recorder"]
