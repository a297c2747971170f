# @package _global_
hydra:
  # The microseconds keep runs that start together apart.
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  output_subdir: null
  help:
    footer: |-
      metric is equalized_odds (if null), equal_opportunity, demographic_parity, predictive_parity or
      false_positive_rate. target_gap and max_gap are fractions, such as 0.03. The search aims at the first, and
      the exit status is 3 if the test rows' gap is over the second.
      hold lists any of f1, accuracy, balanced_accuracy, precision, recall, auc and selection_rate; or mse.
      search.t is the share of each of those scores to keep (0.98), and search.p the penalty for missing it.
      Set any option as key=value. docs/configuration.md explains them all.
    template: |
      ${hydra.help.header}
      == Choices (group=name) ==

      $APP_CONFIG_GROUPS
      == Options ==

      $CONFIG
      ${hydra.help.footer}
