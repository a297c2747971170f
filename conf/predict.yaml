defaults:
  - command
  - override hydra/job_logging: none
  - _self_

run: ???
input: ???
output: ???
max_gap: null
separator: null
encoding: null
sheet: null
decimal: null
day_first: null

hydra:
  job:
    name: predict
  run:
    dir: .
  help:
    header: |
      Score a table with a finished run, and report on its fairness if it has the target and the
      protected columns. For example:
        run=DIR input=new.csv output=scored.csv
      With max_gap=0.05, the exit status is 3 unless these rows show a gap within that.
    footer: Set any option as key=value. docs/your-own-table.md explains them all.
    template: |
      ${hydra.help.header}
      $CONFIG
      ${hydra.help.footer}
