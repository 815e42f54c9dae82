"""Finds input files and reads them as blocks of records."""
