"""What nvdsl shows people: profiles, compiled kernels and pictures of layouts."""
