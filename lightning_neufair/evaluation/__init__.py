"""From a candidate mask to the counts table, as cheaply as the model allows."""
