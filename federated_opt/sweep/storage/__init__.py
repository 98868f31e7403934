"""The files of a sweep. Every table derives from the journal and the confirmation runs."""
