"""The optimizer protocol, and the engine that turns a rule into an optimizer."""
