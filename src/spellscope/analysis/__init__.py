"""Statistics on measurements: tables in, tables out."""
