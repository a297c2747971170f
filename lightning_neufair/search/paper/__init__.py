"""The paper's searches: they need only forward passes, and judge a mask by its exact counts."""
