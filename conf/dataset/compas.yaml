# @package _global_
# ProPublica's two-year file, with only the columns that were known at screening.
defaults:
  - table
  - _self_

dataset:
  name: compas
  sources:
    - file: compas-scores-two-years.csv
      url: https://raw.githubusercontent.com/propublica/compas-analysis/bafff5da3f2e45eca6c2d5055faad269defd135a/compas-scores-two-years.csv
      sha256: c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d
  target: two_year_recid
  positive: 1
  favorable: 0
  protected: sex
  merge:
    race: {Caucasian: [Caucasian], other: "*"}
  features: [sex, age, age_cat, race, juv_fel_count, juv_misd_count, juv_other_count, priors_count, c_charge_degree,
    decile_score, v_decile_score]
  use_protected: true
  max_dropped: 24

presets:
  balance: 0.0
  paper: {name: adamw, lr: 0.001, epochs: 5000, batch_size: 256, even_sampling: false}
