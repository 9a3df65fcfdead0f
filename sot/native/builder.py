"""A script that compiles one library and publishes it atomically: `builder.py TARGET COMMAND...`.

It runs as a process of its own, holding the cache's lock, and imports nothing slow. A checksum
ends the file, because loading a damaged library can crash the interpreter.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def is_intact(library: Path) -> bool:
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def build(target: Path, command: list[str]) -> int:
    for stale in target.parent.glob(f"{target.stem}.*.partial"):
        stale.unlink(missing_ok=True)
    # The compiler of a killed builder may still be writing, so each builder has its own file.
    partial = target.with_suffix(f".{os.getpid()}.partial")
    if status := subprocess.run([*command, "-o", str(partial)]).returncode:
        return status
    data = partial.read_bytes()
    partial.write_bytes(data + hashlib.sha256(data).digest())
    os.replace(partial, target)
    return 0


if __name__ == "__main__":
    os.umask(os.umask(0) | 0o022)  # A library that others can write is never loaded.
    sys.exit(build(Path(sys.argv[1]), sys.argv[2:]))
