"""The real controller's state machine, in a made-up cluster on a virtual clock. Internal.

Nothing here decides anything for the run. `world` joins the parts that surround the machine:
its shell, the store, the scheduler, the workers and a fleet of agents. There are two fleets.
`agents` plays each host by itself over a faulty network, for the fault search. `crowd` plays
thousands of hosts that act alike, and lets `leaps` pass over healthy steps.
"""
