"""A rank's checks for silent data corruption, NaNs, slowness and hangs. Internal.

A guard only reads: it changes no bit of the training.
"""

from slurmft.worker.guards.evidence import MAX_EVIDENCE_BYTES, IncomparableError, claimed, replay
from slurmft.worker.guards.guards import Guards, Readings

__all__ = ["MAX_EVIDENCE_BYTES", "Guards", "IncomparableError", "Readings", "claimed", "replay"]
