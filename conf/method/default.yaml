# The defaults of the dataclasses in ../method.py.
name: default
