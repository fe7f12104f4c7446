"""Every name that slurmft takes from torch, and that torch does not promise to keep.

`required` has those without which nothing can be saved or trained, and `optional` has the rest.
A test fails if any other module uses one.
"""
