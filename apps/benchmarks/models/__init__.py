"""The families other than Whisper, each beside its peers. See docs/performance.md."""
