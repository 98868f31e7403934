"""Turns what earlier releases stored into what this one reads."""
