"""A module for each command. Each imports asv only where it is used, so that measuring works on a node without it."""
