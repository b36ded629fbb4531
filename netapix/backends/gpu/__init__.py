"""The CuPy backend: our own kernels in `kernels.cu`, cuBLAS for large products, and CUDA graphs for replay."""
