"""Speech in text-to-speech voices, for calibration and the parity check."""
