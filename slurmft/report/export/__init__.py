"""Exporters and alerts, in a process of their own that only reads what the run writes. Internal.

The supervisor starts `python -m slurmft.report.export RUN_DIR PARENT_PID` with each launch, and
closes its stdin when the launch has ended. If it has lost its directory, it first writes how there.
"""

from slurmft.report.export.settings import check, is_wanted

__all__ = ["check", "is_wanted"]
