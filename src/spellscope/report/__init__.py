"""Figures, tables and the report page, drawn from stored results."""
