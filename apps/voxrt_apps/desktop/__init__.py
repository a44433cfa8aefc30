"""The captions window: an example of voxrt inside a desktop app."""
