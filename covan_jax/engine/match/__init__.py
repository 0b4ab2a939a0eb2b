"""The relation between two stages: bisimulation up to rewrites that were checked."""
