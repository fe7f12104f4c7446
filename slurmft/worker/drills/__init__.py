"""Fire drills. They only cause faults: nothing that detects or decides may import them."""
