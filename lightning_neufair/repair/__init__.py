"""One repair from start to end: `repair_model`, its options, its result and the frontier."""
