# @package _global_
# US Census Bureau microdata, as the ACSIncome task of Ding, Hardt, Miller and Schmidt. It ships with the package.
defaults:
  - table
  - _self_

dataset:
  name: acs_income
  sources:
    - file: acs_income.parquet
      sha256: 81f1682fc6be4f37c49622571f0983fde0724d0ef68d6c671cbbf97929cc1854
  target: PINCP
  positive: above 50K
  favorable: above 50K
  protected: SEX
  merge:
    PINCP: {above 50K: [1], up to 50K: [0]}
    SEX: {Male: [1], Female: [2]}
    RAC1P: {White: [0], Black: [1], Asian: [5], other: "*"}
  categorical: [COW, MAR, OCCP, POBP, RAC1P, RELP, SEX]
  use_protected: true

presets:
  balance: 0.0
