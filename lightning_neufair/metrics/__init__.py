"""Everything that is computed from decisions: the counts table, gaps, intervals and noise."""
