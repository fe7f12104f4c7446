"""Calls to the operating system and to Slurm that know nothing of a run. Internal."""
