defaults:
  - command
  - dataset: adult
  - model: ${dataset}
  - optimizer: quick
  - regularizer: none
  - search: guided
  - trainer: default
  - override hydra/job_logging: none
  - _self_

metric: null
hold: null
target_gap: null
max_gap: null
layers: null
frontier: null
seed: 0

hydra:
  job:
    name: train
  help:
    header: |
      Train a classifier, keep its best epoch, repair it and report. For example:
        dataset=bank
        dataset=adult dataset.protected=race metric=equal_opportunity seed=1
        dataset=table dataset.path=loans.csv dataset.target=approved dataset.positive=yes dataset.protected=sex
      docs/your-own-table.md explains the dataset's options.
