"""Snapshots on their way from memory to peers and the store, and which ones are kept."""
