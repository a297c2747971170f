# @package _global_
# AHRQ's Medical Expenditure Panel Survey, file HC-192, panel 21, under AHRQ's data use agreement.
defaults:
  - table
  - _self_

dataset:
  name: meps
  sources:
    - file: meps16_panel21.csv
      url: https://meps.ahrq.gov/mepsweb/data_files/pufs/h192ssp.zip
      archive: h192ssp.zip
  accept_terms: false
  target: UTILIZATION
  positive: 1
  favorable: 1
  protected: RACE
  exclude: [PERWT16F]
  categorical: [REGION, SEX, MARRY, FTSTU, ACTDTY, HONRDC, RTHLTH, MNHLTH, HIBPDX, CHDDX, ANGIDX, MIDX, OHRTDX, STRKDX,
    EMPHDX, CHBRON, CHOLDX, CANCERDX, DIABDX, JTPAIN, ARTHDX, ARTHTYPE, ASTHDX, ADHDADDX, PREGNT, WLKLIM, ACTLIM,
    SOCLIM, COGLIM, DFHEAR42, DFSEE42, ADSMOK42, PHQ242, EMPST, POVCAT, INSCOV]
  use_protected: true
  max_dropped: 135
