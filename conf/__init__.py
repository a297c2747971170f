"""Hydra configs, installed as lightning_neufair.conf."""
