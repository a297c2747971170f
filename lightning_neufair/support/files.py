"""Writing files so that a failure loses nothing, and reading them so that no code runs."""

import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_neufair.support.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a file beside `path` that takes its place only once the block has succeeded."""
    system, target = fsspec.url_to_fs(os.fspath(path))
    local = isinstance(system, LocalFileSystem)
    if local:
        target = os.path.realpath(target)  # A link stays a link.
    staged = f"{target}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with Path(staged).open("w+b") if local else system.open(staged, "wb") as file:
            if local and Path(target).exists():
                shutil.copymode(target, staged)
            yield file
            if local:
                file.flush()
                os.fsync(file.fileno())
        if local:
            Path(staged).replace(target)
        else:
            system.cp_file(staged, target)  # `mv` would read brackets in the path as a pattern.
    except OSError as error:
        raise OSError(
            f"Could not write {path} ({error.strerror or error}). Any file that was there is unchanged. "
            "Check that the folder exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            system.rm_file(staged)


def copy_over(source: PathLike, path: PathLike) -> None:
    """Put a file's contents in the place of `path`, by the same safe route."""
    system, name = fsspec.url_to_fs(os.fspath(source))
    with system.open(name, "rb") as contents, replacing(path) as file:
        shutil.copyfileobj(contents, file)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def save_tensors(contents: dict[str, Any], path: PathLike) -> None:
    with replacing(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # How torch reports a full disk.
            raise OSError(str(error.__context__ or error)) from error
        if file.readable():  # Read it back while the old file is still there.
            file.seek(0)
            read_tensors(file, path)


def load_tensors(path: PathLike) -> dict[str, Any]:
    """Load a file of tensors and built-in values."""
    system, source = fsspec.url_to_fs(os.fspath(path))
    with system.open(source, "rb") as file:
        return read_tensors(file, path)


@contextmanager
def explaining_refusals(path: object, kind: type[Exception]) -> Iterator[None]:
    """Say why a safe load failed with an error of this kind."""
    try:
        yield
    except kind as error:
        if culprit := re.search(r"GLOBAL (\S+)|but got <class '(.+?)'>", str(error)):
            raise InputError(
                f"{path} holds a Python object ({culprit[1] or culprit[2]}), and loading it could run code. "
                "Save only tensors and built-in values, as with save_hyperparameters(ignore=[...]), or allow a class "
                "that you trust with torch.serialization.add_safe_globals."
            ) from error
        raise InputError(
            f"{path} is damaged or truncated, or was not written by torch. Restore it from a copy."
        ) from error


def _check_checksums(file: IO[bytes]) -> None:
    """torch stores a CRC of each part of a file, unless it is told not to, and does not check it."""
    if zipfile.is_zipfile(file):
        archive = zipfile.ZipFile(file)
        if all(part.CRC or not part.file_size for part in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile("a part does not match its checksum")
    file.seek(0)


def read_tensors(file: IO[bytes], path: object) -> dict[str, Any]:
    with explaining_refusals(path, Exception):  # A damaged file can fail in the unpickler with almost any type.
        _check_checksums(file)
        contents = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(contents, dict):
        raise InputError(f"{path} holds a {type(contents).__name__}, not a checkpoint or a mask. Check the path.")
    return contents
