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
    footer: Set any option as key=value. docs/configuration.md explains them all.
    template: |
      ${hydra.help.header}
      == Choices (group=name) ==

      $APP_CONFIG_GROUPS
      == Options ==

      $CONFIG
      ${hydra.help.footer}
