"""The controller's process: the asyncio shell around the machine, and all of its I/O."""
