"""One policy for each kind of fault. It takes evidence, and returns a decision with its reason.

A policy may gather more evidence (ask a host to repeat a product, or move a suspect's ranks for a
trial) and journal what it has found. It cannot stop the workers, drain, cordon or readmit a host,
take the run back or end it: it returns a `Decision`, which `control.recovery` carries out.
"""
