"""The precision `int8_calibrated`: products of bytes, with scales that samples have fixed."""
