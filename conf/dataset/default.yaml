# @package _global_
# Yeh, UCI Machine Learning Repository, CC BY 4.0, as the paper's authors distribute it.
defaults:
  - table
  - _self_

dataset:
  name: default
  sources:
    - file: UCI_Credit_Card.csv
      url: https://raw.githubusercontent.com/vdasu/neufair/953c80f82a85b916dc4ffbd76c9832d0d1dcb564/data/UCI_Credit_Card.csv
      sha256: a0f0ab49d6326671d6cd83be5c88dcf18007025fe9a53ecd699119c871176ca1
  target: default.payment.next.month
  positive: 1
  favorable: 0
  protected: SEX
  merge:
    SEX: {male: [1], female: [2]}
  exclude: [ID]
  categorical: [SEX, EDUCATION, MARRIAGE]
  use_protected: true
  max_dropped: 20

presets:
  paper: {epochs: 200, batch_size: 8}
