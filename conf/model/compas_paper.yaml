defaults:
  - compas
