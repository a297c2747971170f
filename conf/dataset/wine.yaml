# @package _global_
# Cortez, Cerdeira, Almeida, Matos and Reis, UCI Machine Learning Repository, CC BY 4.0.
defaults:
  - table
  - _self_

dataset:
  name: wine
  sources:
    - file: winequality-red.csv
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/wine-quality/winequality-red.csv
      sha256: 4a402cf041b025d4566d954c3b9ba8635a3a8a01e039005d97d6a710278cf05e
      adds: {colour: red}
    - file: winequality-white.csv
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/wine-quality/winequality-white.csv
      sha256: 76c3f809815c17c07212622f776311faeb31e87610d52c26d87d6e361b169836
      adds: {colour: white}
  target: quality
  merge:
    quality: {good: [6, 7, 8, 9], poor: "*"}
  positive: good
  favorable: good
  protected: colour
  use_protected: true

presets:
  balance: 0.0
