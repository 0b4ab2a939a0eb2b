"""Fills the record's tables from the last stage and its lineages."""
