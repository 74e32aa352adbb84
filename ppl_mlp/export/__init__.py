"""A fit in the forms that other libraries read: ArviZ and ONNX."""
