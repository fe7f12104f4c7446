"""Takes any loader back to the place that it was saved at. `cursor` explains how."""
