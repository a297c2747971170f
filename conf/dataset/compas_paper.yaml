# @package _global_
# The paper's COMPAS. It leaks its label: is_recid equals two_year_recid on 97% of rows.
defaults:
  - compas
  - _self_

dataset:
  name: compas_paper
  features: [sex, age_cat, race, juv_fel_count, decile_score, decile_score (2), priors_count, priors_count (2),
    c_charge_degree, v_decile_score, is_recid, is_violent_recid]
