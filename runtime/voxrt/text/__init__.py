"""Text out: tokens to words, words to segments, segments to files."""
