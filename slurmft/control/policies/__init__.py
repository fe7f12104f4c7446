"""One policy for each kind of fault. It takes evidence, and returns a decision with its reason.

A policy may gather more evidence (ask a host to repeat a product, or move a suspect's ranks for a
replay) and journal what it has found. It cannot stop the workers, take the run back or end it:
it returns a `control.decisions.Decision`, which `control.recovery` carries out.
"""
