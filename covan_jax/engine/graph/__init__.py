"""One HLO stage as a transition system, and its quotient by bisimulation."""
