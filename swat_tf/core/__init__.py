"""What everything else is built on: the threat and its geometry, seeds, and checks of arguments."""
