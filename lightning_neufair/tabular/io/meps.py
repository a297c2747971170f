"""Preparing panel 21 of the Medical Expenditure Panel Survey from AHRQ's file HC-192."""

from pathlib import Path

import numpy as np
import pandas as pd

from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import write_text
from lightning_neufair.tabular.config import Source
from lightning_neufair.tabular.io.sources import cache_folder, download, find_locally

TERMS = "https://meps.ahrq.gov/data_stats/download_data/pufs/h192/h192doc.shtml#DataA"

# Variables that carry the survey round or the year in their name.
SUFFIXES = {
    "53": "REGION ACTDTY HONRDC RTHLTH MNHLTH CHBRON JTPAIN PREGNT WLKLIM ACTLIM SOCLIM COGLIM EMPST",
    "53X": "AGE MARRY FTSTU",
    "16": "POVCAT INSCOV",
}
ALWAYS_ASKED = "REGION AGE MARRY ASTHDX"
# -1 means that the question does not apply. Lower codes are refusals and unknowns.
SOMETIMES_ASKED = (
    "FTSTU ACTDTY HONRDC RTHLTH MNHLTH HIBPDX CHDDX ANGIDX MIDX OHRTDX STRKDX EMPHDX CHBRON CHOLDX CANCERDX DIABDX "
    "JTPAIN ARTHDX ARTHTYPE ADHDADDX PREGNT WLKLIM ACTLIM SOCLIM COGLIM DFHEAR42 DFSEE42 ADSMOK42 PHQ242 EMPST "
    "POVCAT INSCOV"
)
SCREENED_ONLY = "EDUCYR HIDEG"
UNSCREENED = "SEX PCS42 MCS42 K6SUM42 PERWT16F"
VISITS = "OBTOTV16 OPTOTV16 ERTOT16 IPNGTD16 HHTOTD16"


def prepare(survey: pd.DataFrame) -> pd.DataFrame:
    """Keep panel 21's complete answers. The label is ten or more visits in the year."""
    plain_names = {name + suffix: name for suffix, names in SUFFIXES.items() for name in names.split()}
    # pandas reads a SAS zero as about 5e-79.
    survey = survey[survey["PANEL"] == 21].drop(columns=list(plain_names.values()), errors="ignore").round(8)
    survey = survey.rename(columns=plain_names)
    answered = (survey[ALWAYS_ASKED.split()] >= 0).all(axis=1)
    survey = survey[answered & (survey[f"{SOMETIMES_ASKED} {SCREENED_ONLY}".split()] >= -1).all(axis=1)]
    return survey[f"{ALWAYS_ASKED} {SOMETIMES_ASKED} {UNSCREENED}".split()].assign(
        RACE=np.where((survey["RACEV2X"] == 1) & (survey["HISPANX"] == 2), "White", "Non-White"),
        UTILIZATION=(survey[VISITS.split()].sum(axis=1) >= 10).astype(int),
    )


def locate(source: Source, accept_terms: bool) -> Path:
    """Return the prepared table, making it from AHRQ's file if need be."""
    if path := find_locally(source.file, None):
        return path
    if not accept_terms:
        raise InputError(
            f"MEPS comes from {source.url} under AHRQ's data use agreement. Read it at {TERMS}, then add "
            f"dataset.accept_terms=true. Or put the prepared table, {source.file}, in {cache_folder()} or in a "
            "folder that NEUFAIR_DATA names."
        )
    assert source.archive is not None
    archive = find_locally(source.archive, None) or download(source.archive, source.url, None)
    cache_folder().mkdir(parents=True, exist_ok=True)
    write_text(cache_folder() / source.file, prepare(pd.read_sas(archive, format="xport")).to_csv(index=False))
    return cache_folder() / source.file
