"""The real state machines of the controller and the agents, on a virtual clock. Internal.

Nothing here decides anything for the run. Each module imports only those above it:

    clock, state, store, timings, faults    small models that stand alone
    cluster      the truth that all parts share: hardware, network, store and time
    training     the workers, and the collectives that join them
    holdings     which hosts of a merged fleet hold each snapshot
    machine      the controller's machine, with the shortcuts that reach inside it
    controller   the shell around the controller's machine
    hosts        the shell around each agent's machine, and the fleet of all hosts
    merged       a fleet of thousands, in which one agent speaks for all that act alike
    supervisor   the supervisor and Slurm
    world        joins the parts, passes the time, and causes faults
    leaps        passes over healthy steps
    study        `slurmft simulate`, with its `inputs` and `output`
    seeds        many studies at once, with their mean and their worst
    search       the fault search, with its `invariants`
"""
