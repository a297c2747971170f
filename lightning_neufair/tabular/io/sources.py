"""Finding a benchmark's files: embedded, in NEUFAIR_DATA, in the cache, or at their address."""

import lzma
import os
import sys
import zipfile
from pathlib import Path

import pooch

from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import replacing
from lightning_neufair.tabular.config import Source

EMBEDDED = Path(__file__).parent / "embedded"
TIMEOUT_SECONDS = 5


def cache_folder() -> Path:
    return Path(pooch.os_cache("lightning_neufair"))


def find_locally(name: str, sha256: str | None) -> Path | None:
    folders = [Path(folder).expanduser()] if (folder := os.environ.get("NEUFAIR_DATA")) else []
    for path in (folder / name for folder in (*folders, cache_folder())):
        if path.is_file():
            if sha256 and pooch.file_hash(str(path)) != sha256:
                raise InputError(f"{path} is not the expected file: its sha256 is not {sha256}. Replace or delete it.")
            return path
    return None


def download(name: str, url: str, sha256: str | None) -> Path:
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(url, sha256, fname=name, path=cache_folder(), downloader=downloader))
    except (OSError, ValueError) as error:
        cause = "the download does not match its checksum" if type(error) is ValueError else type(error).__name__
        raise OSError(
            f"Could not get {name} ({cause}). Download it from {url} and put it in {cache_folder()}, "
            "or in a folder that NEUFAIR_DATA names."
        ) from error


def locate(source: Source) -> Path:
    if path := find_locally(source.file, source.sha256):
        return path
    if (embedded := EMBEDDED / source.file).is_file():
        return embedded
    if (compressed := EMBEDDED / f"{source.file}.xz").is_file():
        return _cache(source.file, lzma.decompress(compressed.read_bytes()))
    if source.archive is None:
        return download(source.file, source.url, source.sha256)
    archive = find_locally(source.archive, source.archive_sha256)
    with zipfile.ZipFile(archive or download(source.archive, source.url, source.archive_sha256)) as opened:
        return _cache(source.file, opened.read(source.file))


def _cache(name: str, contents: bytes) -> Path:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with replacing(cache_folder() / name) as file:
        file.write(contents)
    return cache_folder() / name
