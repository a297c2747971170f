defaults:
  - command
  - search: guided
  - override hydra/job_logging: none
  - _self_

run: null
runs: runs
data: null
metric: null
hold: null
target_gap: null
max_gap: null
layers: null
frontier: null
seed: null

hydra:
  job:
    name: repair
  help:
    header: |
      Repair a run's unrepaired weights again, into a new run. Without run=DIR it takes the latest
      finished run under runs/. A metric, hold, target_gap or seed of null is that run's own. For example:
        search=sa search.p=3.0
        search=tune target_gap=0.03 'hold=[recall,auc]'
        run=DIR frontier=[0.99,0.98,0.95]
    template: |
      ${hydra.help.header}
      Searches: guided, rescale, tune, sa, rw, single, exhaustive, none.

      $CONFIG
      ${hydra.help.footer}
