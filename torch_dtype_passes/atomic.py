"""Writing files so that a failure never damages the ones that are there."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def require_writable(destination: str | os.PathLike[str]) -> None:
    """Fails before the long work and not after it."""
    path = Path(destination)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")


@contextlib.contextmanager
def staged(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to. On success, that file and its siblings move into place."""
    require_writable(destination)
    final = Path(destination).resolve()
    with tempfile.TemporaryDirectory(dir=final.parent, prefix=".staging-") as folder:
        path = Path(folder, final.name)
        yield path
        # The main file goes last, as it refers to the others.
        for written in sorted(Path(folder).iterdir(), key=lambda file: file == path):
            written.replace(final.parent / written.name)
