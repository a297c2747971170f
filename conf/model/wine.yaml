defaults:
  - poster_two
