defaults:
  - /base/search@_here_
  - _self_

name: single
