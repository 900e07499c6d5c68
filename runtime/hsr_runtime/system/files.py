"""How every file of ours takes its name: whole or not at all, and never a stranger's unasked."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hsr_runtime.errors import OutputError
from hsr_runtime.system.locks import LONGEST_AFFIX, workspace

# A Path keeps one slash of "://". A single letter is a Windows drive.
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+:/|/vsi[a-z0-9_]+[/?]", re.IGNORECASE)
_MAX_NAME_BYTES = 255


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into one line."""
    try:
        yield
    except OSError as error:
        no_room = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = "free some space, or write to another disk" if no_room else "write it elsewhere"
        cause = " ".join(str(error.strerror or error).split())
        raise OutputError(f"cannot write {path} ({cause}): {way_out}") from error


def check_local(path: str | Path) -> None:
    if remote := _REMOTE.match(Path(path).as_posix()):
        raise OutputError(
            f"an output cannot go to {remote[0].replace(':/', '://')}, as it is filled in place: "
            "write it to a local disk, and copy it from there"
        )


def followed(path: Path) -> Path:
    """Where a write to `path` lands: a link stays, and what it points at is replaced."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def check_place(path: Path, *, is_folder: bool = False) -> Path:
    """Refuse a name that could not be written. Returns the nearest folder that exists."""
    check_local(path)
    if len(os.fsencode(path.name)) + LONGEST_AFFIX > _MAX_NAME_BYTES:
        raise OutputError(f"the name of {path} is too long: shorten it")
    target = followed(path)
    if os.path.lexists(target) and not (target.is_dir() if is_folder else target.is_file()):
        kind = "a folder" if target.is_dir() else "not a folder" if is_folder else "not a file"
        raise OutputError(f"{path} is {kind}: give the output another name")
    folder = next(parent for parent in target.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise OutputError(f"{folder} is not a folder that you may write in: choose another")
    return folder


def copy_access(old: Path, new: Path, *, also: int = 0) -> None:
    """Give `new` the owner, group and mode of `old`, as far as this user and the disk allow."""
    with suppress(OSError):
        status = old.stat()
        if hasattr(os, "chown"):
            for owner, group in (-1, status.st_gid), (status.st_uid, -1):
                with suppress(OSError):
                    os.chown(new, owner, group)
        new.chmod(stat.S_IMODE(status.st_mode) | also)


def newcomer(path: Path) -> OutputError:
    return OutputError(f"{path} appeared during the run, and is left as it is: move it away")


def publish(draft: Path, path: Path, *, replace: bool) -> None:
    """Give a finished file its name. What has that name already goes only if `replace` says so."""
    if replace:
        copy_access(path, draft)
        draft.replace(followed(path))
        return
    try:
        os.link(draft, path)  # Unlike a rename, this fails if the name is taken.
    except OSError:
        if os.path.lexists(path):
            raise newcomer(path) from None
        draft.rename(path)  # A folder, or a file system with no links.
    else:
        draft.unlink()


@contextmanager
def replacing(
    path: Path, *, overwrite: bool = True, part_of: Path | None = None, durable: bool = True
) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole.

    If it is `part_of` another file, it is drafted in that one's workspace. Unless it is `durable`,
    a power cut may damage it.
    """
    check_local(path)
    with writing(path), workspace(part_of or followed(path), wait=True) as folder:
        with (draft := folder / path.name).open("wb") as file:
            copy_access(path, draft)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        publish(draft, path, replace=overwrite)


def write_whole(path: Path, data: bytes, *, overwrite: bool = True, durable: bool = True) -> None:
    with replacing(path, overwrite=overwrite, durable=durable) as file:
        file.write(data)


class SideFile:
    """A report, picture or checkpoint. It is refused here, before any work, if it has to be."""

    def __init__(self, path: Path, suffixes: Sequence[str], *, overwrite: bool) -> None:
        if path.suffix.lower() not in suffixes:
            raise OutputError(f"{path} must end in {' or '.join(suffixes)}")
        with writing(path):
            check_place(path)
        if os.path.lexists(path) and not overwrite:
            raise OutputError(f"{path} exists: pass --overwrite to replace it")
        self.path, self._may_replace = path, overwrite

    def write(self, data: bytes) -> None:
        """Write it, or write it again."""
        write_whole(self.path, data, overwrite=self._may_replace)
        self._may_replace = True


def refuse_to_replace(output: Path | None, inputs: Iterable[Path]) -> None:
    if output and output.exists() and any(p.exists() and output.samefile(p) for p in inputs):
        raise OutputError(f"{output} is an input of this command: choose another name")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
