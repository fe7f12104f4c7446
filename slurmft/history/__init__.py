"""What a run stores: its journal and tables, metrics, lease and requests. Internal."""
