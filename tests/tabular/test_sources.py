import hashlib
import http.server
import socket
import threading
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from aif360.datasets.meps_dataset_panel21_fy2016 import default_preprocessing

from lightning_neufair.tabular.config import Source
from lightning_neufair.tabular.io import meps, sources

CONTENTS = b"a,b\n1,2\n"
SHA256 = hashlib.sha256(CONTENTS).hexdigest()


@pytest.fixture(autouse=True)
def no_data_folder(monkeypatch):
    monkeypatch.delenv("NEUFAIR_DATA", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def server(tmp_path):
    (served := tmp_path / "served").mkdir()
    (served / "rows.csv").write_bytes(CONTENTS)
    with zipfile.ZipFile(served / "rows.zip", "w") as archive:
        archive.writestr("rows.csv", CONTENTS)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("served", ["rows.csv", "rows.zip"])
def test_a_download_is_cached(server, served):
    source = Source("rows.csv", f"{server}/{served}", SHA256, archive=served if "zip" in served else None)
    assert sources.locate(source).read_bytes() == CONTENTS
    Path("served", served).unlink()
    assert sources.locate(source) == sources.cache_folder() / "rows.csv"


def test_a_download_with_another_checksum_is_not_kept(server):
    with pytest.raises(OSError, match="checksum"):
        sources.locate(Source("rows.csv", f"{server}/rows.csv", "0" * 64))
    assert not list(sources.cache_folder().iterdir())


def test_the_data_folder_comes_first_and_is_checked_too(server, monkeypatch):
    monkeypatch.setenv("NEUFAIR_DATA", "served")
    assert sources.locate(Source("rows.csv", f"{server}/absent", SHA256)) == Path("served/rows.csv")
    with pytest.raises(ValueError, match="sha256"):
        sources.locate(Source("rows.csv", f"{server}/absent", "0" * 64))


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_offline_the_error_names_the_file_its_address_and_the_folder(listening, monkeypatch):
    monkeypatch.setattr(sources, "TIMEOUT_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}/rows.csv"
        with pytest.raises(OSError) as caught:
            sources.locate(Source("rows.csv", url, SHA256))
    assert all(part in str(caught.value) for part in (url, str(sources.cache_folder()), "NEUFAIR_DATA"))


def test_the_embedded_adult_file_is_ucis(server):
    path = sources.locate(Source("adult.data", f"{server}/absent"))
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith("5b00264637dbfec36bdeaab5676b0b30")


def survey(rows=3000):
    rng = np.random.default_rng(0)
    suffixes = {name: suffix for suffix, names in meps.SUFFIXES.items() for name in names.split()}
    answers = f"{meps.ALWAYS_ASKED} {meps.SOMETIMES_ASKED} {meps.SCREENED_ONLY} {meps.UNSCREENED}".split()
    columns = {
        name + suffixes.get(name, ""): rng.choice([-8, -1, 1, 2], rows, p=[0.01, 0.05, 0.47, 0.47]) for name in answers
    }
    columns |= {name: rng.integers(0, 5, rows) for name in meps.VISITS.split()}
    columns |= {
        "PANEL": rng.integers(20, 22, rows),
        "RACEV2X": rng.integers(1, 4, rows),
        "HISPANX": rng.integers(1, 3, rows),
    }
    return pd.DataFrame(columns).astype(float)


def test_the_meps_preparation_agrees_with_aif360():
    prepared = meps.prepare(survey())
    assert 100 < len(prepared) < 1500
    pd.testing.assert_frame_equal(prepared, default_preprocessing(survey())[prepared.columns], check_dtype=False)


def test_meps_is_fetched_only_once_its_terms_are_accepted(server, monkeypatch):
    source = Source("meps.csv", f"{server}/rows.zip", archive="h192ssp.zip")
    with pytest.raises(ValueError, match="accept_terms=true"):
        meps.locate(source, accept_terms=False)
    assert not sources.cache_folder().exists()
    monkeypatch.setattr(pd, "read_sas", lambda *_, **__: survey())
    assert len(pd.read_csv(meps.locate(source, accept_terms=True))) == len(meps.prepare(survey()))
