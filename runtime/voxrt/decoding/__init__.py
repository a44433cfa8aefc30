"""The one KV-cache decode loop, and what it is made of."""
