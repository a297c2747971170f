"""The commands. No other package imports Hydra."""
