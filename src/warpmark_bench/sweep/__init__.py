"""`warpmark bench --sweep`: speed on problems that nobody tuned for."""
