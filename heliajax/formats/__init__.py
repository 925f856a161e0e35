"""Files in and out, and the `Model` that a `.tflite` file holds."""
