defaults:
  - /search_options@_here_
  - _self_

name: tune
