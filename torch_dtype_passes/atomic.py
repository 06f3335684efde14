"""Writing files as ``open(path, "wb")`` would, but only once their content is complete."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DESCRIPTOR_FOLDERS = {Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")}


def require_writable(destination: str | os.PathLike[str]) -> None:
    """Fails before the long work and not after it."""
    path = Path(destination)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Choose another name, or change its mode.")


def is_stream(destination: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe, a device or a descriptor, beside which no other file can lie."""
    path = Path(destination).absolute()
    return path.parent in _DESCRIPTOR_FOLDERS or (path.exists() and not path.is_file())


@contextlib.contextmanager
def staged(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to. On success, that file and its siblings go into place."""
    require_writable(destination)
    final = Path(destination)
    is_beside = not is_stream(final) and os.access(final.parent, os.W_OK)
    with tempfile.TemporaryDirectory(
        ".staging", ".", final.parent if is_beside else None
    ) as folder:
        path = Path(folder, final.name)
        yield path
        for sibling in [file for file in Path(folder).iterdir() if file != path]:
            # Replaced and not overwritten, since a loaded model may have the old one mapped.
            place = final.with_name(sibling.name)
            if place.exists():
                shutil.copymode(place, sibling)
            sibling.replace(place)
        if os.path.lexists(final):
            _write_into(final, path)
        else:
            shutil.move(path, final)


def _write_into(final: Path, content: Path) -> None:
    """The file stays the same file: for its links, its mode and whoever holds it open."""
    with content.open("rb") as source:
        if is_stream(final) or not final.exists():
            with final.open("wb") as stream:
                shutil.copyfileobj(source, stream)
            return
        old_size, new_size = final.stat().st_size, content.stat().st_size
        try:  # It grows first, so that a full disk shows while the old content is still whole.
            with final.open("ab") as file:
                source.seek(old_size)
                shutil.copyfileobj(source, file)
        except BaseException:
            os.truncate(final, old_size)
            raise
        with final.open("r+b") as file:
            source.seek(0)
            shutil.copyfileobj(source, file)
            file.truncate(new_size)
