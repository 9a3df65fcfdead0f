"""Writing files so that a failure loses nothing, and is named for what it is."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole."""
    with named_failures(path):
        if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
            with path.open("wb") as file:
                yield file
            return
        destination = Path(os.path.realpath(path))
        temporary = destination.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with temporary.open("xb") as file:
                if destination.exists():
                    temporary.chmod(destination.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def named_failures(path: Path) -> Iterator[None]:
    """Raise the system's error, such as a full disk, which torch's writers hide behind theirs."""
    earlier = sys.exception()  # The caller may be handling an error of its own.
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and cause is not earlier:
            if isinstance(cause, OSError) and cause.errno is not None:
                raise OSError(cause.errno, cause.strerror, str(path)) from None
            cause = cause.__context__
        raise
