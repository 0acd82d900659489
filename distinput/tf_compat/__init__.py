"""TensorFlow's device names and `MultiDeviceIterator`."""
