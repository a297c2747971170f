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
layers: null
frontier: null
seed: null

hydra:
  job:
    name: repair
  help:
    header: |
      Repair a run's unrepaired weights again, into a new run. Without run=DIR it takes the latest
      finished run under runs/. A metric, hold or seed of null is that run's own. For example:
        search=sa search.p=3.0
        run=DIR frontier=[0.99,0.98,0.95]
      metric is equalized_odds, equal_opportunity or demographic_parity. hold is f1, accuracy or balanced_accuracy.
      search.t is the share of the held score to keep (0.98), and search.p the penalty for missing it.
    template: |
      ${hydra.help.header}
      Searches: guided, rescale, sa, rw, single, exhaustive, none.

      $CONFIG
      ${hydra.help.footer}
