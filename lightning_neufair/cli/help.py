"""A bare --help. Hydra's own takes three times as long, as it first lists all of its internal config groups."""

from importlib.resources import files
from pathlib import Path
from string import Template

import hydra
from omegaconf import OmegaConf


def help_text(configs: str, name: str) -> str:
    place = configs.removeprefix("pkg://")
    root = Path(place) if place == configs else files(place)
    initialize = hydra.initialize_config_dir if place == configs else hydra.initialize_config_module
    with initialize(place, version_base="1.3"):
        composed = hydra.compose(name, return_hydra_config=True)
    groups = ""
    for group in sorted(group for group in composed.hydra.runtime.choices if not group.startswith("hydra/")):
        choices = [file.name.removesuffix(".yaml") for file in (root / group).iterdir() if file.name.endswith(".yaml")]
        groups += f"{group}: {', '.join(sorted(choices))}\n"
    options = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return Template(composed.hydra.help.template).substitute(
        APP_CONFIG_GROUPS=groups, CONFIG=OmegaConf.to_yaml(options)
    )
