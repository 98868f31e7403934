"""From the `[sweep]` table to a checked plan of what is searched."""
