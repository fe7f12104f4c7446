"""Which hosts the run has, where their ranks go, and when one is lost."""
