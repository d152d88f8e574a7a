"""Calibrate a model for `int8_calibrated`: run it in float32 on samples, and reduce what its products read."""
