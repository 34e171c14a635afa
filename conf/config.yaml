# The types, defaults and limits are the dataclasses of settings.py.
defaults:
  - dgcytof_settings
  - method: default
  - _self_
