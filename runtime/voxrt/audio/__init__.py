"""Audio in: files, arrays and microphones, down to mel frames and speech windows."""
