# @package _global_
# Becker and Kohavi, UCI Machine Learning Repository, CC BY 4.0. A copy ships with the package.
defaults:
  - table
  - _self_

dataset:
  name: adult
  sources:
    - file: adult.data
      url: https://archive.ics.uci.edu/ml/machine-learning-databases/adult/adult.data
      sha256: 5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d
  header: [age, workclass, fnlwgt, education, education-num, marital-status, occupation, relationship, race, sex,
    capital-gain, capital-loss, hours-per-week, native-country, income]
  target: income
  positive: ">50K"
  favorable: ">50K"
  protected: sex
  merge:
    race: {White: [White], other: "*"}
  exclude: [education, native-country]
  use_protected: true
  max_dropped: 50

presets:
  balance: 0.0
  paper: {epochs: 20000, batch_size: 0, even_sampling: false}
