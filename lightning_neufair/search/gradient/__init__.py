"""The searches that follow the objective's gradient: dropping units, rescaling them, and tuning weights."""
