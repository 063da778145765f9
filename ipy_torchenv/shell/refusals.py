"""Our own errors, as IPython shows them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from IPython.core.error import UsageError

from ipy_torchenv.core.errors import CheckFailed, TorchEnvError

_EARLIER = "ipy_torchenv_earlier_error"


@contextmanager
def as_usage_errors() -> Iterator[None]:
    """IPython will overwrite `sys.last_value` with ours, so ours carries the error that the user wants explained."""
    try:
        yield
    except TorchEnvError as error:
        traceback.clear_frames(error.__traceback__)  # IPython keeps the last error, and these hold users' objects
        error.__context__ = None
        refusal = UsageError(str(error))
        setattr(refusal, _EARLIER, last_user_error())
        raise refusal from None
    except CheckFailed as failure:
        setattr(failure, _EARLIER, last_user_error())
        raise


def is_ours(error: BaseException) -> bool:
    return _EARLIER in vars(error)


def last_user_error() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    return vars(error)[_EARLIER] if error is not None and is_ours(error) else error
