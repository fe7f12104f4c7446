"""What the controller, the agents and the workers say to one another. Internal."""
