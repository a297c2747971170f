# @package _global_
# A user's own file, and the base of every benchmark. docs/your-own-table.md explains each option.
dataset:
  name: table
  path: null
  task: binary
  target: null
  positive: null
  favorable: null
  protected: null
  crossed: true
  cuts: null
  merge: null
  groups: null
  split: null
  person: null
  weight: null
  features: null
  exclude: null
  categorical: null
  use_protected: false
  separator: null
  encoding: null
  sheet: null
  decimal: null
  day_first: null

presets:
  balance: 0.5
  paper: {name: sgd, lr: 0.01, epochs: 1000, batch_size: 128, even_sampling: true}
