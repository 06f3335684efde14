"""Writing a file, or a model and its data, so that the write is whole or does not happen."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_DESCRIPTOR_FOLDERS = {Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")}


def is_stream(destination: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe, a device or a descriptor, beside which no other file can lie."""
    path = Path(destination).absolute()
    return path.parent in _DESCRIPTOR_FOLDERS or (path.exists() and not path.is_file())


def require_writable(destination: str | os.PathLike[str]) -> None:
    """Fails before the long work and not after it."""
    path = Path(destination)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Choose another name, or change its mode.")
    if is_stream(path):
        return
    if not (folder := _real(path).parent).is_dir():
        raise FileNotFoundError(f"The folder {folder} does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"The folder {folder} is read-only. Choose another folder.")


def data_paths(destination: str | os.PathLike[str]) -> list[Path]:
    """Returns where the external data of a model goes: beside the file, and beside a symlink to it.

    Runtimes look beside the path that they were given. The data is named after the real file,
    so that two versions which one link has pointed to never share it.
    """
    real = _real(destination)
    folders = dict.fromkeys([real.parent, _real(Path(destination).parent)])
    return [folder / f"{real.name}.data" for folder in folders]


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def staged(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to. On success, that file and its ``.data`` replace the old ones."""
    require_writable(destination)
    with contextlib.ExitStack() as cleanup:

        def staging_for(final: Path, folder: Path | None) -> Path:
            directory = tempfile.TemporaryDirectory(".staging", ".", folder)
            return Path(cleanup.enter_context(directory), final.name)

        if is_stream(destination):
            yield (path := staging_for(Path(destination), None))
            with path.open("rb") as source, open(destination, "wb") as stream:
                shutil.copyfileobj(source, stream)
            return
        final = _real(destination)
        yield (path := staging_for(final, final.parent))
        moves = {}
        if (data := Path(f"{path}.data")).exists():
            beside_the_file, *beside_a_link = data_paths(destination)
            moves[beside_the_file] = data
            for place in beside_a_link:
                moves[place] = shutil.copyfile(data, staging_for(place, place.parent))
        moves[final] = path
        for old, new in moves.items():
            _inherit_access(old, new)
        if len(moves) == 1:
            path.replace(final)
        else:
            _replace_together(moves)


def _inherit_access(old: Path, new: Path) -> None:
    if old.exists():
        require_writable(old)
        shutil.copymode(old, new)
        with contextlib.suppress(AttributeError, OSError):  # Only root may give a file away.
            os.chown(new, old.stat().st_uid, old.stat().st_gid)


def _replace_together(moves: Mapping[Path, Path]) -> None:
    """Puts each new file in its place, the graph last, or else restores the old ones.

    No rename takes two files. So the old graph leaves first and the new one arrives last, and a
    process that is killed in between leaves no graph beside another model's weights.
    """
    suffix = f".{os.urandom(4).hex()}.old"
    backups = {place: Path(f"{place}{suffix}") for place in moves if os.path.lexists(place)}
    try:
        for place in reversed(backups):
            place.replace(backups[place])
        for place, new in moves.items():
            new.replace(place)
    finally:
        # An interrupt can come after any step, so the files themselves say how far it got.
        if [*moves.values()][-1].exists():
            for place, new in moves.items():
                if place in backups and os.path.lexists(backups[place]):
                    backups[place].replace(place)
                elif not new.exists():
                    place.unlink()
        for backup in backups.values():
            backup.unlink(missing_ok=True)
