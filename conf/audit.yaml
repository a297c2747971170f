defaults:
  - command
  - override hydra/job_logging: none
  - _self_

input: ???
output: null
score: null
threshold: null
decision: null
selected: null
task: binary
target: null
positive: null
favorable: null
protected: ???
crossed: true
cuts: null
merge: null
groups: null
weight: null
metric: null
max_gap: null
separator: null
encoding: null
sheet: null
decimal: null

hydra:
  job:
    name: audit
  run:
    dir: .
  help:
    header: |
      Report on the fairness of any model's scores or decisions in a table. Nothing is searched. For example:
        input=scored.csv score=pd threshold=0.3 target=bad positive=1 favorable=0 protected=sex output=audit.html
        input=decided.csv decision=approved selected=yes protected=race
      With max_gap=0.05, the exit status is 3 if the gap is over that.
    footer: Set any option as key=value. docs/audit.md explains them all.
    template: |
      ${hydra.help.header}
      $CONFIG
      ${hydra.help.footer}
