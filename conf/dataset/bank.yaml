# @package _global_
# Moro, Rita and Cortez, UCI Machine Learning Repository, CC BY 4.0.
defaults:
  - table
  - _self_

dataset:
  name: bank
  sources:
    - file: bank-full.csv
      sha256: d1513ec63b385506f7cfce9f2c5caa9fe99e7ba4e8c3fa264b3aaf0f849ed32d
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/00222/bank.zip
      archive: bank.zip
      archive_sha256: 99d7e8eb12401ed278b793984423915411ea8df099e1795f9fefe254f513fe5e
  target: "y"
  positive: "yes"
  favorable: "yes"
  protected: age
  # The paper compares ages 18 to 25 with 42 to 48.
  cuts: {age: [26, 42, 49]}
  groups: [under 26, 42 to under 49]
  use_protected: true
  max_dropped: 24

presets:
  paper: {epochs: 500, batch_size: 16}
