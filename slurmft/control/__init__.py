"""The controller: a pure state machine that decides what a run does. Start at `machine`."""
