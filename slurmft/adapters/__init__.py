"""One file for each framework. None is imported until a script uses its framework."""
