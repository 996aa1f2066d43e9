"""What is measured: for each kernel family, its cases, inputs, float64 reference, baseline and peers."""
