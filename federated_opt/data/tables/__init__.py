"""Reads tables, and decides what each column is and how it is encoded."""
